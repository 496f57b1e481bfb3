"""Explain a failure of a module that generates text: find the step, and then search that.

A step is searched as a function of its own, which is given the buffers as the reference had them
before it, and returns what it would write to them.
"""

from ireefleet_jobs.planning.flow import Flow, FlowError
from ireefleet_jobs.planning.generation import as_published, step_words
from ireefleet_jobs.protocol.running import Referenced, ReferenceRequest
from ireefleet_jobs.workflows.explain.failed_result import SearchedStep
from ireefleet_jobs.workflows.explain.failures import explain_failure
from ireefleet_jobs.workflows.explain.judge import PartJudge, framework_of, trace_values
from ireefleet_jobs.workflows.explain.search import Search
from ireefleet_jobs.workflows.explain.wrong_numbers import (
    explains_as_a_whole,
    finds_wrong_operations,
)

_BETWEEN_THE_STEPS = (
    "Given the reference's cache, each operation is right in this call, in the one before it and "
    "in the first. So the fault seems to be in how the module keeps its cache between calls."
)


def explain_generation(search: Search) -> Flow[None]:
    yield from (_wrong_logits if search.failed.has_wrong_numbers else _failure)(search)


def _wrong_logits(search: Search) -> Flow[None]:
    """Search the first wrong step, and then those that may have left it a wrong cache."""
    wrong, reference = search.failed.call_index, framework_of(search)
    assert reference
    yield from search.update(reference=reference.name)

    def judge_of(index: int) -> Flow[PartJudge]:
        yield from _turn_to_call(search, index)
        if problem := (yield from trace_values(search, reference)):
            raise FlowError(f"{reference.name} cannot give each operation's value. {problem}")
        return PartJudge(search, reference)

    for index in dict.fromkeys((wrong, max(0, wrong - 1), 0)):
        if (yield from finds_wrong_operations((yield from judge_of(index)))):
            return
    if not (yield from explains_as_a_whole((yield from judge_of(wrong)))):
        raise FlowError(_BETWEEN_THE_STEPS)


def _failure(search: Search) -> Flow[None]:
    """An error or a crash does not say which function it came from, so try each."""
    failed, problems = search.failed, []
    called = [call.function.name for call in failed.verify.execution.calls] if failed.verify else []
    for function in dict.fromkeys(called or [each.name for each in failed.imported.functions]):
        if called:
            yield from _turn_to_call(search, called.index(function))
        else:
            yield from _turn_to(search, SearchedStep(function=function), f"the function {function}")
        try:
            yield from explain_failure(search)
        except FlowError as problem:
            if search.explanation.culprits:
                raise
            problems.append(problem)
        else:
            return
    yield from search.update(step="")
    raise problems[0] if problems else FlowError("It was never exported, so it has no operations.")


def _turn_to_call(search: Search, index: int) -> Flow[None]:
    failed = search.failed
    assert failed.verify
    execution = failed.verify.execution
    request = ReferenceRequest(
        software=search.trials.context.framework,
        model=as_published(failed.program.model),
        calls=(),
        prompt=execution.prompt,
        until=index,
    )
    answer: Referenced = (yield from search.trials.ask(request, "the cache before a step")).answer
    if answer.failure:
        raise FlowError(f"The reference cannot give its cache. {answer.failure.message}")
    call, (buffers,) = execution.calls[index], answer.outputs
    call = call.replace(inputs=(*call.inputs[: -len(buffers)], *buffers))
    step = SearchedStep(function=call.function.name, call=call)
    yield from _turn_to(search, step, step_words(execution, index))


def _turn_to(search: Search, step: SearchedStep, words: str) -> Flow[None]:
    search.failed = search.failed.replace(step=step)
    yield from search.update(step=words)
    yield from search.outline()

"""Real inputs: turn a program's samples into its cases' tensors, and its outputs into answers."""

from collections.abc import Sequence
from dataclasses import replace

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.outcomes import Outcome
from ireefleet_jobs.planning.building import import_stock
from ireefleet_jobs.planning.context import BuildContext, find_framework
from ireefleet_jobs.planning.flow import Flow, gather
from ireefleet_jobs.planning.prompts import sized_for
from ireefleet_jobs.planning.verdicts import PendingResult
from ireefleet_jobs.protocol.calls import BoundCall
from ireefleet_jobs.protocol.samples import (
    Interpreted,
    InterpretRequest,
    Prepared,
    PreparedSample,
    PrepareRequest,
)
from ireefleet_jobs.protocol.tasks import FinishedTask
from ireefleet_jobs.resolve.job import JobCase, Sample
from ireefleet_jobs.resolve.programs import input_types_of
from ireefleet_jobs.results.report import Output, as_stored
from ireefleet_jobs.spec.samples import ModelTask
from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.sources import GivenTensors, IgnoredOutput, Tensor

_TEXTS_IN_A_TASK, _FILES_IN_A_TASK = 256, 8

Inputs = tuple[Argument, ...] | None


def with_samples_prepared(
    context: BuildContext, pending: PendingResult
) -> Flow[BuildContext | tuple[PendingResult, Failure]]:
    """Give the context in which each case that has a sample has its inputs, or its problem.

    A traced model takes its shapes from those inputs. For any other, they must fit its signature.
    """
    program = context.program
    assert program.preprocessor
    functions: Sequence[Function] = ()
    if not program.model.is_traced_here:
        functions = (yield from import_stock(context, pending)).functions
        if not functions:  # The import's own failure says why.
            return context
    software = yield from find_framework(context, program.preprocessor.frontend)
    if isinstance(software, Failure):
        return pending, software
    cases = list(program.cases)
    batches = _batches(cases, functions)
    requests = (
        PrepareRequest(
            software=software,
            preprocessor=program.preprocessor,
            samples=tuple(cases[index].sample or Sample() for index in indices),
            arguments=inputs,
            are_prompts=bool(program.model.generator),
        )
        for inputs, indices in batches
    )
    finished = yield from gather([_prepare(context, request) for request in requests])
    warnings = {}
    for (_, indices), done in zip(batches, finished, strict=True):
        if done.answer.failure:
            return pending.after(done), done.answer.failure
        for index, prepared in zip(indices, done.answer.samples, strict=True):
            cases[index] = _with_inputs(context, cases[index], prepared)
            warnings[str(cases[index].name)] = prepared.warnings
    model = program.model
    if model.generator:
        if limits := next((done.answer.limits for done in finished if done.answer.limits), None):
            shape, cases = sized_for(cases, model.generator.cache_length, limits)
            is_for_a_cpu = context.compile_target_for(context.target).is_ours_to_tune
            model = model.replace(generator=shape.replace(is_for_a_cpu=is_for_a_cpu))
    elif model.is_traced_here:
        calls = (call for case in cases for call in case.calls)
        model = model.replace(input_types=input_types_of(calls, model.input_types))
    return replace(
        context,
        program=program.replace(model=model, cases=tuple(cases)),
        model_task=finished[0].answer.task,
        sample_warnings=warnings,
    )


def _batches(
    cases: Sequence[JobCase], functions: Sequence[Function]
) -> list[tuple[Inputs, list[int]]]:
    """Share out the cases that have samples. There is always one batch, which finds the task."""
    by_function: dict[str | None, list[int]] = {}
    for index, case in enumerate(cases):
        if case.sample and case.sample.needs_preparing and not case.problem:
            by_function.setdefault(case.calls[0].function, []).append(index)
    has_files = any(case.sample and case.sample.files for case in cases)
    size = _FILES_IN_A_TASK if has_files else _TEXTS_IN_A_TASK
    batches: list[tuple[Inputs, list[int]]] = []
    for name, indices in by_function.items():
        inputs = next((each.inputs for each in functions if name in (None, each.name)), None)
        batches += [(inputs, indices[at : at + size]) for at in range(0, len(indices), size)]
    return batches or [(None, [])]


def _prepare(context: BuildContext, request: PrepareRequest) -> Flow[FinishedTask[Prepared]]:
    """Prepare a batch. If that ends its process, find out which of its samples did."""
    done: FinishedTask[Prepared] = yield context.task(request, context.program.name)
    failure = done.answer.failure
    is_violent = failure and failure.blames_program and failure.outcome is not Outcome.ERROR
    if not (failure and is_violent and request.samples):
        return done
    if len(request.samples) == 1:
        names = " and ".join(file.name for file in request.samples[0].files) or "The text"
        lost = PreparedSample(problem=f"{names} cannot be prepared. {failure.message}")
        done = yield from _prepare(context, request.replace(samples=()))  # For the task.
        return replace(done, answer=done.answer.replace(samples=(lost,)))
    alone = (request.replace(samples=(sample,)) for sample in request.samples)
    each = yield from gather([_prepare(context, own) for own in alone])
    samples = tuple(sample for own in each for sample in own.answer.samples)
    done = next((own for own in each if own.answer.failure), each[0])
    return replace(done, answer=done.answer.replace(samples=samples))


def _with_inputs(context: BuildContext, case: JobCase, prepared: PreparedSample) -> JobCase:
    if prepared.problem:
        return case.replace(problem=prepared.problem)
    model = context.program.model
    by_name = model.frontend == "hf" or (model.is_traced_here and len(prepared.inputs) > 1)
    inputs: GivenTensors = dict(prepared.inputs) if by_name else tuple(prepared.inputs.values())
    return case.replace(calls=(case.calls[0].replace(inputs=inputs),))


def unusable_sample(case: JobCase | None) -> Failure | None:
    """Give the failure of a case whose sample cannot be read."""
    if case and case.sample and case.problem:
        return Failure.of(Fault.BAD_SOURCE, case.problem, "its sample cannot be used")
    return None


def wants_answer(context: BuildContext, calls: Sequence[BoundCall]) -> bool:
    """Whether a case's outputs are to be put in words. A bundle has no software for that."""
    if context.program.model.generator:  # Its answer is its text.
        return False
    if not context.model_task or context.job.bundling or len(calls) > 1:
        return False
    return bool(calls[0].expect) and not calls[0].are_inputs_ours


def with_answer(
    context: BuildContext, pending: PendingResult, call: BoundCall, outputs: Sequence[Output]
) -> Flow[PendingResult]:
    """Add what IREE and the reference answered. The verdict never depends on that."""
    expected = tuple(each for each in call.expect or () if not isinstance(each, IgnoredOutput))
    if not len(outputs) == len(expected) == len(call.function.outputs):
        return pending
    names = tuple(each.name for each in call.function.outputs)
    return (
        yield from in_words(
            context, pending, context.model_task, names, as_stored(outputs), expected
        )
    )


def in_words(
    context: BuildContext,
    pending: PendingResult,
    task: ModelTask | None,
    names: tuple[str, ...],
    got: tuple[Tensor, ...],
    expected: tuple[Tensor, ...],
) -> Flow[PendingResult]:
    """Have the preprocessor read both sides' outputs, and note that as the result's answer."""
    preprocessor = context.program.preprocessor
    assert preprocessor and pending.case
    software = yield from find_framework(context, preprocessor.frontend)
    if isinstance(software, Failure):
        return pending.noting(f"Its outputs could not be put in words. {software.summary}")
    sample = pending.case.sample or Sample()
    request = InterpretRequest(
        software=software,
        preprocessor=preprocessor,
        task=task,
        text=sample.text,
        context=sample.context,
        names=names,
        got=got,
        expected=expected,
    )
    done: FinishedTask[Interpreted] = yield context.task(request, pending.label)
    pending = pending.but(task_ids=(*pending.task_ids, done.task_id))
    if failure := done.answer.failure:
        return pending.noting(f"Its outputs could not be put in words. {failure.summary}")
    return pending.noting(answer=done.answer.answer)

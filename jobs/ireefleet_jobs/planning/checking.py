"""One case on one module: check its calls, get the reference, verify, and time."""

from collections.abc import Sequence

from ireefleet_jobs.devices import Needs
from ireefleet_jobs.outcomes import Outcome, Step
from ireefleet_jobs.planning.building import Build
from ireefleet_jobs.planning.cases import bind_case
from ireefleet_jobs.planning.flow import Find, Flow, Verdict
from ireefleet_jobs.planning.pair import Pair
from ireefleet_jobs.planning.verdicts import Draft
from ireefleet_jobs.tasks import (
    BenchmarkRequest,
    BoundCall,
    Done,
    Execution,
    Referenced,
    ReferenceRequest,
    Timed,
    Verified,
    VerifyRequest,
)
from ireefleet_jobs.tensors.sources import Drawn


def check_case(pair: Pair, build: Build, draft: Draft, needs: Needs) -> Flow[None]:
    verdict = yield from _verdict(pair, build, draft, needs)
    yield verdict


def ask_reference(
    pair: Pair, build: Build, draft: Draft, calls: Sequence[BoundCall]
) -> Flow[Done[Referenced]]:
    bare = tuple(call.replace(expect=None) for call in calls)
    request = ReferenceRequest(software=pair.framework, model=build.model, calls=bare)
    done: Done[Referenced] = yield pair.task(request, draft.label)
    return done


def _verdict(pair: Pair, build: Build, draft: Draft, needs: Needs) -> Flow[Verdict]:
    assert build.compiled
    try:
        calls = bind_case(draft.case, build.functions, build.compiled.functions)
    except ValueError as problem:
        return draft.verdict(Step.VERIFY, Outcome.ERROR, str(problem))
    assert draft.case
    case = draft.case

    uses_reference = bool(pair.frontend.extra) and any(call.expect is None for call in calls)
    if uses_reference:
        referenced = yield from ask_reference(pair, build, draft, calls)
        draft = draft.after(referenced)
        if failure := referenced.answer.failure:
            return draft.failed(Step.REFERENCE, failure)
        calls = tuple(
            call.replace(expect=outputs) if call.expect is None else call
            for call, outputs in zip(calls, referenced.answer.outputs, strict=True)
        )

    execution = Execution(
        module=build.compiled.digest,
        parameters=(*pair.program.parameters, *build.imported.parameters),
        driver=pair.program.driver or pair.target.driver,
        calls=calls,
        built=tuple(map(build.as_built, calls)),
    )
    is_random = any(isinstance(tensor, Drawn) for call in calls for tensor in call.inputs)
    request = VerifyRequest(
        software=pair.toolchain,
        position=draft.position,
        execution=execution,
        tolerance=case.tolerance,
        conversions=dict(build.conversions),
        keep_outputs=pair.job.keep_outputs,
        random_reference=uses_reference and is_random,
    )
    verified: Done[Verified] = yield pair.task(request, draft.label, needs)
    draft = draft.after(verified).noting(outputs=list(verified.answer.outputs))
    if failure := verified.answer.failure:
        return draft.failed(Step.VERIFY, failure)
    outcome = Outcome.PASSED if verified.answer.compared else Outcome.RAN
    if case.benchmark is None:
        return draft.verdict(Step.VERIFY, outcome)

    # On the very device that verified it, with the framework beside it where that node has it.
    alone = needs.replace(device_id=verified.device_id, alone=True)
    both = alone.replace(software=(*alone.software, *pair.framework.items()))
    beside = pair.frontend.extra and (yield Find(both, timeout=0)).sites
    benchmark = BenchmarkRequest(
        software=pair.toolchain,
        position=draft.position,
        execution=execution.replace(calls=tuple(call.replace(expect=None) for call in calls)),
        settings=case.benchmark,
        reference=build.model if beside else None,
    )
    timed: Done[Timed] = yield pair.task(benchmark, draft.label, both if beside else alone)
    draft = draft.after(timed).noting(timing=timed.answer.timing)
    if failure := timed.answer.failure:
        return draft.failed(Step.BENCHMARK, failure)
    return draft.verdict(Step.BENCHMARK, outcome)

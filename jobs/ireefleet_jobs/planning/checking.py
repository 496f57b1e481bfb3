"""One case on one module: check its calls, get the reference, verify, and time."""

from collections.abc import Sequence
from dataclasses import replace

from ireefleet_jobs.answers import Compiled, Referenced, Verified
from ireefleet_jobs.devices import Needs
from ireefleet_jobs.errors import InputError
from ireefleet_jobs.faults import Failure, Fault
from ireefleet_jobs.job import Bundling
from ireefleet_jobs.outcomes import Outcome, Step
from ireefleet_jobs.planning.building import Build
from ireefleet_jobs.planning.cases import bind_case
from ireefleet_jobs.planning.flow import Flow, Verdict
from ireefleet_jobs.planning.pair import Pair
from ireefleet_jobs.planning.peers import blame, cross_check
from ireefleet_jobs.planning.timing import time_case
from ireefleet_jobs.planning.verdicts import Draft
from ireefleet_jobs.tasks import BoundCall, Done, Execution, ReferenceRequest, VerifyRequest
from ireefleet_jobs.tensors.sources import Drawn, Ignored


def ask_reference(
    pair: Pair, build: Build, draft: Draft, calls: Sequence[BoundCall]
) -> Flow[Done[Referenced]]:
    bare = tuple(call.replace(expect=None) for call in calls)
    request = ReferenceRequest(software=pair.framework, model=build.model, calls=bare)
    done: Done[Referenced] = yield pair.task(request, draft.label)
    return done


def check_case(
    pair: Pair, build: Build, draft: Draft, needs: Needs, instead: Needs | None = None
) -> Flow[Verdict]:
    assert build.compiled
    try:
        calls = bind_case(draft.case, build.functions, build.compiled.functions)
    except InputError as problem:
        return draft.failed(Step.VERIFY, Failure.of(Fault.REFUSED, str(problem)))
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

    if pair.job.bundling is Bundling.PREPARING:
        return draft.verdict(Step.COMPILE, Outcome.COMPILED)

    execution = Execution(
        module=build.compiled.digest,
        parameters=(*pair.program.parameters, *build.imported.parameters),
        driver=pair.program.driver or pair.target.driver,
        calls=calls,
        built=tuple(map(build.as_built, calls)),
    )
    is_random = any(isinstance(tensor, Drawn) for call in calls for tensor in call.inputs)
    request = VerifyRequest(
        software=pair.runtime,
        position=draft.position + "+" * draft.moves,
        execution=execution,
        tolerance=case.tolerance.under(pair.target.thresholds, pair.target.toolchain),
        conversions=dict(build.conversions),
        keep_outputs=pair.job.keep_outputs,
        random_reference=uses_reference and is_random,
    )
    task = pair.task(request, draft.label, needs, instead)
    task = replace(task, device_memory=_least_memory(build.compiled, calls))
    verified: Done[Verified] = yield task
    draft = draft.after(verified).noting(outputs=list(verified.answer.outputs))
    if failure := verified.answer.failure:
        return (yield from blame(task, verified, draft, failure))
    outcome, message = Outcome.PASSED, ""
    if not verified.answer.compared:
        draft, found = yield from cross_check(pair, build, draft, verified)
        if isinstance(found, Failure):
            return draft.failed(Step.VERIFY, found)
        outcome, message = Outcome.RAN, found
    if case.benchmark is None:
        return draft.verdict(Step.VERIFY, outcome, message)

    timed = yield from time_case(pair, build, draft, execution, needs, verified.device_id or "")
    draft = draft.after(timed).noting(timing=timed.answer.timing)
    if failure := timed.answer.failure:
        return draft.failed(Step.BENCHMARK, failure)
    return draft.verdict(Step.BENCHMARK, outcome, message)


def _least_memory(module: Compiled, calls: Sequence[BoundCall]) -> int:
    """Its weights, inputs and outputs. What it needs in between shows only when it runs."""
    tensors = (each for call in calls for each in (*call.inputs, *(call.expect or ())))
    weights = (module.cost and module.cost.size) or 0
    return weights + sum(each.type.byte_size for each in tensors if not isinstance(each, Ignored))

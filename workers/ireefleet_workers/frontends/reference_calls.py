"""Call a model in its own framework: for the right outputs, or for its time."""

from collections.abc import Callable, Sequence

from ireefleet_jobs.tensors.signatures import Function
from ireefleet_jobs.tensors.types import TensorType, raw_bytes
from ireefleet_workers.frontends import CannotLoadError, Frontend, Source
from ireefleet_workers.frontends.examining import Call, Examination
from ireefleet_workers.runner import wire
from ireefleet_workers.runner.sampling import Sampler, one_by_one, rounds_for
from ireefleet_workers.runner.wire import Response


def run(
    frontend: Frontend, source: Source, request: wire.Header, data: list[bytearray]
) -> Response:
    """Reply with each output and its traits. The data holds each output, then any scores of it."""
    try:
        examination = Examination(lambda: frontend.load_to_check(source), _calls(request, data))
    except CannotLoadError as error:
        return {"cannot_load": str(error)}, []
    described: list[list[wire.Header]] = []
    buffers = []
    for findings in examination.findings():
        described.append([])
        for each in findings:
            output: wire.Header = {
                "type": str(TensorType.of(each.output)),
                "traits": each.traits.model_dump(),
            }
            buffers.append(raw_bytes(each.output))
            if each.selection:
                scores, axis = each.selection
                output["selection"] = {"type": str(TensorType.of(scores)), "axis": axis}
                buffers.append(raw_bytes(scores))
            described[-1].append(output)
    return {"outputs": described, "warnings": examination.reference.warnings}, buffers


def take_samples(
    frontend: Frontend, source: Source, request: wire.Header, data: list[bytearray]
) -> Response:
    reference = frontend.load(source)
    calls: Sequence[Callable[[], object]] = [
        reference.prepare(call.function, call.inputs) for call in _calls(request, data)
    ]
    seconds = request["seconds"]
    sampler = Sampler(one_by_one(lambda: [call() for call in calls]), seconds / 5)
    rounds = rounds_for(seconds, request["fewest"], sampler.estimate)
    samples = [sampler.sample(seconds / rounds) for _ in range(rounds)]
    return {"samples": samples, "engine": reference.engine}, []


def _calls(request: wire.Header, data: list[bytearray]) -> list[Call]:
    buffers = iter(data)
    return [
        Call(
            Function.model_validate(call["function"]),
            [TensorType.parse(type).view(next(buffers)) for type in call["inputs"]],
            call["is_random"],
        )
        for call in request["calls"]
    ]

"""Call a model in its own framework: for its time, or for outputs that can be relied on.

To find that out, the reference is called a few more times: with its inputs changed in their last
bits, with other random inputs, and with what its standard leaves open decided the other way.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ireefleet_jobs.tensors.comparison import Tolerance, bounds_for, compare_values
from ireefleet_jobs.tensors.numerics import CHUNK, root_mean_square, select_alike, widen
from ireefleet_jobs.tensors.signatures import Function, Leeway
from ireefleet_jobs.tensors.traits import Traits, traits_of
from ireefleet_jobs.tensors.types import Array, TensorType, dtype_of, raw_bytes
from ireefleet_workers.frontends import CannotLoadError, Frontend, Reference, Source
from ireefleet_workers.frontends.precision import loss_at_precision
from ireefleet_workers.runner import wire
from ireefleet_workers.runner.sampling import Sampler, one_by_one, rounds_for
from ireefleet_workers.runner.wire import Response

_CHEAP_CPU_SECONDS = 30
"""Calls that take longer are made only once, or they might not end within the step's limit."""
_LARGEST_NUDGED = 16 * CHUNK
_TIMES_THE_MOVE = 4
"""A module may be this many times as far from the reference as the reference is from itself."""
_MOST_LEEWAY = 1e-3
"""Of the root mean square, so that an error of 1% in each element never passes for rounding."""
_MOST_TIPPED = 0.01
"""If more elements than this lie at the edge of a step, the case is meant to test that edge."""

_RANDOM = "changes from run to run in the reference itself"
_ONLY_ROUNDING = "is mere rounding: it changes throughout with the last bits of the inputs"
_ADVICE_ON_RANDOM = "Export the model for inference, or pass its random numbers as inputs"

Outputs = list[list[Array]]
"""For each call."""


@dataclass(frozen=True)
class Link:
    """An input that is an output of an earlier call."""

    call: int
    output: int


@dataclass(frozen=True)
class SharedBuffer:
    name: str
    initial: Array


@dataclass(frozen=True)
class Call:
    function: Function
    inputs: "Sequence[Array | Link | SharedBuffer]"
    is_random: Sequence[bool]
    """For each input, whether it was drawn at random."""

    @property
    def arrays(self) -> list[Array] | None:
        """Give its inputs, unless any of them depends on another call."""
        arrays = [each for each in self.inputs if isinstance(each, np.ndarray)]
        return arrays if len(arrays) == len(self.inputs) else None


def run(load: Callable[[], Reference], request: wire.Header, data: list[bytearray]) -> Response:
    """Reply with each output and its traits. The data holds each output, then any scores of it."""
    try:
        examination = Examination(load, _calls(request, data))
    except CannotLoadError as error:
        return {"cannot_load": str(error)}, []
    return reply_with(examination.findings(), examination.reference.warnings)


def reply_with(found: Sequence[Sequence["Finding"]], warnings: Sequence[str]) -> Response:
    described: list[list[wire.Header]] = []
    buffers = []
    for findings in found:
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
    return {"outputs": described, "warnings": warnings}, buffers


def take_samples(
    frontend: Frontend, source: Source, request: wire.Header, data: list[bytearray]
) -> Response:
    reference = frontend.load(source)
    stated = _calls(request, data)
    inputs = [arrays for call in stated if (arrays := call.arrays) is not None]
    if len(inputs) < len(stated):
        inputs = [arrays for arrays, _ in _make_calls(reference, stated)]
    calls: Sequence[Callable[[], object]] = [
        reference.prepare(call.function, arrays)
        for call, arrays in zip(stated, inputs, strict=True)
    ]
    seconds = request["seconds"]
    sampler = Sampler(one_by_one(lambda: [call() for call in calls]), seconds / 5)
    rounds = rounds_for(seconds, request["fewest"], sampler.estimate)
    samples = [sampler.sample(seconds / rounds) for _ in range(rounds)]
    return {"samples": samples, "engine": reference.engine}, []


def _calls(request: wire.Header, data: list[bytearray]) -> list[Call]:
    buffers, shared = iter(data), dict[str, SharedBuffer]()

    def input_of(given: wire.Header) -> "Array | Link | SharedBuffer":
        if "output" in given:
            return Link(given["call"], given["output"])
        type, name = TensorType.parse(given["type"]), given["buffer"]
        if name is None:
            return type.view(next(buffers))
        if name not in shared:
            shared[name] = SharedBuffer(name, type.view(next(buffers)))
        return shared[name]

    return [
        Call(
            Function.model_validate(call["function"]),
            list(map(input_of, call["inputs"])),
            [given.get("is_random", False) for given in call["inputs"]],
        )
        for call in request["calls"]
    ]


@dataclass
class Finding:
    """One output, with what has been learned of it."""

    output: Array
    traits: Traits
    selection: tuple[Array, int] | None = None
    """Of indices: the scores that they select from, and the axis."""

    def note(self, **traits: object) -> None:
        self.traits = self.traits.replace(**traits)


class Examination:
    def __init__(self, load: Callable[[], Reference], calls: Sequence[Call]) -> None:
        self._load = load
        self._calls = calls
        self.reference = load()
        self._has_state = False
        self._found: list[list[Finding]] = []

    def findings(self) -> list[list[Finding]]:
        """Examine each output of each call."""
        start = time.process_time()
        outputs = _outputs_of(self.reference, self._calls)
        is_cheap = time.process_time() - start < _CHEAP_CPU_SECONDS
        self._found = [[Finding(each, traits_of(each)) for each in arrays] for arrays in outputs]
        is_repeatable = self._check_repeats() if is_cheap else False
        if is_repeatable:
            self._check_rounding()
            self._check_dependence()
            self._check_open_choices()
        if self.reference.at_half_precision:
            dtype, narrow = self.reference.at_half_precision
            for found, other in self._pairs(_outputs_of(narrow, self._calls)):
                if not dtype_of(other.dtype).is_exact:
                    found.note(**loss_at_precision([found.output], [other], dtype))
        return self._found

    def _check_repeats(self) -> bool:
        """Note the outputs that are random. Gives whether there is none."""
        again = self._again(self._calls)
        differing = [
            found for found, other in self._pairs(again) if not _agree(other, found.output)
        ]
        self._has_state = again is None or bool(differing)
        draws = {op for call in self._calls for op in self.reference.random_ops(call.function)}
        if draws:  # With a seed, every fresh load gives the same numbers, which are not IREE's.
            reason = f"depends on random numbers ({', '.join(sorted(draws))})"
            random = differing or [each for findings in self._found for each in findings]
        elif self._has_state:  # State changes an answer too, which only a fresh load rules out.
            reason = _RANDOM
            fresh = self._pairs(self._again(self._calls))
            random = [found for found, other in fresh if not _agree(other, found.output)]
        else:
            return True
        for each in random:
            each.note(undetermined=f"{reason}. {_ADVICE_ON_RANDOM}", is_inherent=True)
        return not random

    def _check_rounding(self) -> None:
        nudged = self._again(_with_floats(self._calls, _nudged, only_random=False))
        for found, other in self._pairs(nudged):
            if other.shape == found.output.shape and 0 < other.size <= _LARGEST_NUDGED:
                found.note(leeway=leeway_between(found.output, other))
                if _is_only_rounding(found.output, other):
                    found.note(undetermined=_ONLY_ROUNDING, is_inherent=True)

    def _check_dependence(self) -> None:
        """Note the outputs of floats that take no notice of the random inputs."""
        redrawn = self._again(_with_floats(self._calls, _redrawn, only_random=True))
        for found, other in self._pairs(redrawn):
            if not dtype_of(other.dtype).is_exact and _agree(other, found.output):
                found.note(is_constant=True)

    def _check_open_choices(self) -> None:
        if not self.reference.can_look_inside:
            return
        reference = self._load() if self._has_state else self.reference
        for call, findings in zip(self._calls, self._found, strict=True):
            if call.arrays is None:
                return
            inside = reference.look_inside(call.function, call.arrays, any(call.is_random))
            if inside is None:
                return
            for index, (found, other) in enumerate(zip(findings, inside.outputs, strict=True)):
                found.selection = inside.selections.get(index)
                # A NaN that reaches an output has been handed on, which every module must do.
                if inside.open_choice and not (found.traits.has_nan or _stands_for(other, found)):
                    found.note(undetermined=f"depends on {inside.open_choice}")

    def _again(self, calls: Sequence[Call] | None) -> Outputs | None:
        """Make calls again, or give None if the reference refuses, which proves nothing."""
        if calls is None:
            return None
        try:
            return _outputs_of(self._load() if self._has_state else self.reference, calls)
        except Exception:
            return None

    def _pairs(self, outputs: Outputs | None) -> Iterator[tuple[Finding, Array]]:
        for findings, arrays in zip(self._found, outputs or (), strict=False):
            yield from zip(findings, arrays, strict=False)


def leeway_between(output: Array, nudged: Array) -> Leeway | None:
    """What rounding may do to an output, going by how it moved with the last bits of the inputs."""
    dtype = dtype_of(output.dtype)
    values = widen(output).reshape(-1)
    with np.errstate(invalid="ignore"):
        moves = np.abs(widen(nudged).reshape(-1) - values)
        moves = moves[_TIMES_THE_MOVE * moves > dtype.rtol * np.abs(values)]
    if not moves.size or dtype.kind == "bool":
        return None
    if (moves == 1).all() and (values == np.round(values)).all():
        share = moves.size / values.size
        return (
            Leeway(atol=1, most_inexact=_TIMES_THE_MOVE * share) if share <= _MOST_TIPPED else None
        )
    # A move far beyond the tolerance of the whole tensor is a jump, or a model that is unstable.
    most = min(10 * dtype.rtol, max(dtype.rtol, _MOST_LEEWAY)) * root_mean_square(output)
    atol = min(most, _TIMES_THE_MOVE * float(moves[moves <= most].max(initial=0)))
    return (
        Leeway(atol=atol, most_inexact=1)
        if atol > bounds_for(output, Tolerance(), dtype).atol
        else None
    )


def _is_only_rounding(output: Array, nudged: Array) -> bool:
    """Whether most of an output moved by a good part of itself, as a sum that cancels to 0 does."""
    if dtype_of(output.dtype).is_exact:
        return False
    values = widen(output)
    with np.errstate(invalid="ignore"):
        has_moved = (values != 0) & (np.abs(widen(nudged) - values) > 0.1 * np.abs(values))
    return bool(has_moved.mean() > 0.5)


def _outputs_of(reference: Reference, calls: Sequence[Call]) -> Outputs:
    return [outputs for _, outputs in _make_calls(reference, calls)]


def _make_calls(
    reference: Reference, calls: Sequence[Call]
) -> list[tuple[list[Array], list[Array]]]:
    """Make calls in order, on buffers that start anew. Gives the inputs and outputs of each."""
    made: list[tuple[list[Array], list[Array]]] = []
    buffers: dict[str, Array] = {}

    def array_of(given: "Array | Link | SharedBuffer") -> Array:
        if isinstance(given, SharedBuffer):
            if given.name not in buffers:
                buffers[given.name] = given.initial.copy()
            return buffers[given.name]
        return (made[given.call][1][given.output] if isinstance(given, Link) else given).copy()

    for call in calls:
        if (inputs := call.arrays) is None:
            inputs = list(map(array_of, call.inputs))
            outputs = reference.call_in_place(call.function, inputs)
        else:
            outputs = reference.prepare(call.function, inputs)()
        made.append((inputs, [array.copy() for array in outputs]))
    return made


def _with_floats(
    calls: Sequence[Call], change: Callable[[Array], Array], *, only_random: bool
) -> list[Call] | None:
    """The calls with their inputs of floats changed. None if they have no such input."""
    changed, has_any = [], False
    for call in calls:
        inputs = list(call.inputs)
        for index, array in enumerate(inputs):
            if not isinstance(array, np.ndarray):
                continue
            dtype = dtype_of(array.dtype)
            is_fit = dtype.kind == "float" and dtype.size > 1 and 0 < array.size <= _LARGEST_NUDGED
            if is_fit and (call.is_random[index] or not only_random):
                inputs[index] = np.asarray(change(array), array.dtype)
                has_any = True
        changed.append(replace(call, inputs=inputs))
    return changed if has_any else None


def _nudged(array: Array) -> Array:
    """Change each value in its last bits. Whole numbers stay, as they may be sizes."""
    rtol = dtype_of(array.dtype).rtol
    share = rtol / (10 if array.itemsize == 2 else 100)
    values = widen(array)
    factors = 1 + share * np.random.RandomState(0).uniform(-1, 1, array.shape)
    return np.where(values == np.round(values), values, values * factors)


def _redrawn(array: Array) -> Array:
    """Other values, in the same range as far as the array shows it."""
    values = widen(array)
    low, high = values.min(), values.max()
    if array.size < 8:  # So few values show little of their range.
        low, high = min(low, low / 2), max(high, high / 2)
    return np.asarray(np.random.RandomState(1).uniform(low, high, array.shape))


def _stands_for(other: Array, found: Finding) -> bool:
    if _agree(other, found.output):
        return True
    if not found.selection or other.shape != found.output.shape:
        return False
    scores, axis = found.selection
    return select_alike(other, found.output, scores, axis, dtype_of(scores.dtype).rtol)


def _agree(got: Array, want: Array) -> bool:
    """Say whether outputs agree by the default tolerance, as threads may add in another order."""
    type = TensorType.of(want)
    if TensorType.of(got) != type:
        return False
    return compare_values(got, want, bounds_for(want, Tolerance(), type.dtype)) is None

"""Where a tensor's values come from. A source is small; the tensor is made where it is used."""

import math
from collections.abc import Callable, Iterator
from typing import IO, Annotated, Literal

import numpy as np
from pydantic import Field

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.base.value import Digest, Value
from ireefleet_jobs.tensors.files import CHUNK, TensorFormat, read_array, read_chunks
from ireefleet_jobs.tensors.literals import parse_values
from ireefleet_jobs.tensors.types import Array, TensorType

Opener = Callable[[Digest], IO[bytes]]


class LiteralTensor(Value):
    """Values written out in the job."""

    kind: Literal["written"] = "written"
    type: TensorType
    values: str
    signless: bool = False
    """Spelled `iN` with no negative value: it may stand for an unsigned tensor too."""
    is_buffer: bool = False
    """Spelled with `&`: passed as plain storage with no shape, such as for an output."""

    def load(self, open: Opener) -> Array:
        return parse_values(self.type, self.values)

    def chunks(self, open: Opener) -> Iterator[Array]:
        """The elements in order, a few at a time, for a process that must not hold them all."""
        flat = self.load(open).flat
        return (flat[start : start + CHUNK] for start in range(0, self.type.count, CHUNK))


class StoredTensor(Value):
    """Values in an artifact."""

    kind: Literal["stored"] = "stored"
    type: TensorType
    digest: Digest
    format: TensorFormat = "raw"
    member: str = ""
    offset: int = 0
    """Where it starts, in a file that holds several."""
    signless: bool = False
    is_buffer: bool = False

    def load(self, open: Opener) -> Array:
        with open(self.digest) as file:
            file.seek(self.offset)
            return read_array(file, self.format, self.type, self.member)

    def chunks(self, open: Opener) -> Iterator[Array]:
        with open(self.digest) as file:
            file.seek(self.offset)
            yield from read_chunks(file, self.format, self.type, self.member)


class _GeneratedTensor(Value):
    type: TensorType
    seed: int
    signless: bool = False

    def load(self, open: Opener) -> Array:
        values = np.empty(self.type.count, self.type.dtype.numpy)
        for index, chunk in enumerate(self.chunks(open)):
            values[index * CHUNK : (index + 1) * CHUNK] = chunk
        return values.reshape(self.type.static_shape)

    def chunks(self, open: Opener) -> Iterator[Array]:
        raise NotImplementedError


class FormulaTensor(_GeneratedTensor):
    """`coeff * numpy.random.rand() + offset`, from a seeded stream that numpy never changes."""

    kind: Literal["formula"] = "formula"
    coeff: float
    offset: float
    skip: int
    """How many numbers of the stream went to the tensors before it."""

    def chunks(self, open: Opener) -> Iterator[Array]:
        stream = np.random.RandomState(self.seed)
        for start in range(0, self.skip, CHUNK):
            stream.random_sample(min(CHUNK, self.skip - start))
        for start in range(0, self.type.count, CHUNK):
            values = stream.random_sample(min(CHUNK, self.type.count - start))
            yield (self.coeff * values + self.offset).astype(self.type.dtype.numpy)


class RandomTensor(_GeneratedTensor):
    """Values drawn uniformly from `[low, high)`."""

    kind: Literal["drawn"] = "drawn"
    low: int | float
    high: int | float

    def chunks(self, open: Opener) -> Iterator[Array]:
        # The reference and the device may draw on different nodes. Of numpy's random streams,
        # only a bit generator's raw one is promised to stay the same between its releases.
        generator = np.random.PCG64(self.seed)
        parts = 2 if self.type.dtype.kind == "complex" else 1
        for start in range(0, self.type.count, CHUNK):
            count = parts * min(CHUNK, self.type.count - start)
            yield self._from_bits(np.asarray(generator.random_raw(count)))

    def _from_bits(self, bits: Array) -> Array:
        dtype = self.type.dtype
        values: Array
        if dtype.is_exact:
            low = math.ceil(self.low)
            span = math.ceil(self.high) - math.ceil(self.low)
            values = (bits if span >> 64 else bits % np.uint64(span)) + np.uint64(low % 2**64)
        else:
            values = self.low + (bits >> np.uint64(11)) * 2.0**-53 * (self.high - self.low)
        if dtype.kind == "complex":
            values = values.view(np.complex128)
        return values.astype(dtype.numpy)


class BareNumber(Value):
    """A number such as `7`, whose type the function's signature will give."""

    kind: Literal["bare"] = "bare"
    value: str


class IgnoredOutput(Value):
    """An output that may hold anything."""

    kind: Literal["ignored"] = "ignored"


_WithValues = LiteralTensor | StoredTensor | RandomTensor | FormulaTensor
Tensor = Annotated[_WithValues, Field(discriminator="kind")]
Expected = Annotated[_WithValues | IgnoredOutput, Field(discriminator="kind")]


class NamedBuffer(Value):
    """A tensor that stays on the device for all the calls of a case, which may change it."""

    kind: Literal["buffer"] = "buffer"
    name: str
    initial: Tensor

    @property
    def type(self) -> TensorType:
        return self.initial.type


class OutputPlace(Value):
    """An output of an earlier call, as a case names it."""

    kind: Literal["place"] = "place"
    call: int
    output: int | str


class PassedOutput(Value):
    """An output of an earlier call, which goes to a later one without leaving the device."""

    kind: Literal["passed"] = "passed"
    call: int
    output: int
    type: TensorType
    """It may have sizes that only the earlier call will settle."""


CallInput = Annotated[_WithValues | NamedBuffer | PassedOutput, Field(discriminator="kind")]
GivenTensor = Annotated[
    _WithValues | BareNumber | IgnoredOutput | NamedBuffer | OutputPlace,
    Field(discriminator="kind"),
]
GivenTensors = tuple[GivenTensor, ...] | dict[str, GivenTensor]
"""The inputs or expected outputs of a call, by position or by name."""


def values_of(given: CallInput) -> Tensor | None:
    """Give the values that an input has before any call is made, if it has any by then."""
    if isinstance(given, PassedOutput):
        return None
    return given.initial if isinstance(given, NamedBuffer) else given


def is_buffer(given: CallInput) -> bool:
    tensor = values_of(given)
    return isinstance(tensor, LiteralTensor | StoredTensor) and tensor.is_buffer


def drawn(
    type: TensorType, seed: int, low: float | None = None, high: float | None = None
) -> RandomTensor:
    """Random values: by default floats in [-1, 1), and integers 0 and 1, which index safely."""
    dtype = type.within_limits().dtype
    if low is None:
        low = 0 if dtype.is_exact or (high is not None and high > 0) else -1
    if high is None:
        high = 2 if dtype.is_exact else 1
    if not (math.isfinite(high - low) and low < high):
        raise InputError(f"low ({low}) must be less than high ({high}), and both finite.")
    if dtype.is_exact:
        bits = 1 if dtype.kind == "bool" else dtype.bits
        least = -(1 << bits - 1) if dtype.kind == "int" else 0
        if not least <= math.ceil(low) < math.ceil(high) <= least + (1 << bits):
            raise InputError(f"[{low}, {high}) is not a range of {dtype} values. Change its ends.")
    return RandomTensor(
        type=type, low=low, high=high, seed=seed, signless=dtype.kind == "int" and low >= 0
    )

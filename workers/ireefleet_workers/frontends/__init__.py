"""One module for each kind of source, run in a warm child. A new one implements `Frontend`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ireefleet_jobs.spec.frontends import Route
from ireefleet_workers.runner.wire import Header, RefusedError

if TYPE_CHECKING:  # These load pydantic, which the frontend of MLIR does without.
    from ireefleet_jobs.protocol.calls import PinnedFunction
    from ireefleet_jobs.protocol.prompts import Decoding
    from ireefleet_jobs.resolve.job import Model
    from ireefleet_jobs.tensors.signatures import Function
    from ireefleet_jobs.tensors.types import Array, TensorType

DIALECT_FOLDER = "framework"
PARAMETER_SCOPE = "model"
HIDDEN_NAN = "a NaN that these inputs make inside the model"
ORDER_OF_TIES = "the order of values that are tied, which the framework leaves open"
SEVERAL_SHAPES = "it can pin one set of shapes to a case. Give each call a case of its own."


@dataclass(frozen=True)
class Source:
    """A model whose files are laid out in a folder."""

    model_fields: Header
    folder: Path

    @cached_property
    def model(self) -> Model:
        from ireefleet_jobs.resolve.job import Model

        return Model.model_validate(self.model_fields)

    @property
    def path(self) -> Path:
        return self.folder / str(self.model_fields["name"])

    @property
    def stem(self) -> str:
        return self.path.name if self.path.is_dir() else self.path.stem


@dataclass(frozen=True)
class Conversion:
    """What an import is asked for."""

    source: Source
    out: Path
    route: Route
    pin_fields: Sequence[Header]
    as_text: bool
    decompose: Sequence[str] = ()

    @cached_property
    def pins(self) -> tuple[PinnedFunction, ...]:
        from ireefleet_jobs.protocol.calls import PinnedFunction

        return tuple(map(PinnedFunction.model_validate, self.pin_fields))

    def pinned_types(self) -> tuple[TensorType, ...]:
        """Give the input types of a format that holds one function."""
        if len(self.pins) > 1:
            raise RefusedError(SEVERAL_SHAPES)
        return self.pins[0].inputs

    def write(self, mlir: str) -> Path:
        path = self.out / f"{self.source.stem}.mlir"
        path.write_text(mlir, encoding="utf-8")
        return path

    def note_dialect(self, suffix: str, text: str) -> None:
        """Set down the framework's own IR before lowering it, so that it outlives a crash."""
        (self.out / DIALECT_FOLDER).mkdir(exist_ok=True)
        (self.out / DIALECT_FOLDER / f"{self.source.stem}{suffix}").write_text(
            text, encoding="utf-8"
        )


@dataclass(frozen=True)
class Converted:
    path: Path
    """The compiler's input."""
    steps: Sequence[str] = ()
    """What was done to get it, in words."""
    parameters: Path | None = None
    """An archive of the weights, for `PARAMETER_SCOPE`."""
    warnings: Sequence[str] = ()
    decoding: Decoding | None = None
    """Of a module that generates text."""


def thread_count() -> int:
    """Give the threads to use, for a framework that does not read this variable by itself."""
    return int(os.environ.get("OMP_NUM_THREADS", "1"))


class CannotLoadError(RefusedError):
    """A model that imports is beyond its reference, whatever the inputs."""


@dataclass(frozen=True)
class Inside:
    """What a call gave with each choice that the framework leaves open made the other way."""

    outputs: Sequence[Array]
    open_choice: str
    """One such choice that came up, in words. Empty if none did."""
    selections: Mapping[int, tuple[Array, int]]
    """For each output that holds indices: the scores that they select from, and the axis."""


class Reference:
    """A model loaded in its own framework, with fresh state."""

    engine: str
    """The framework, its version and the device that it uses."""
    warnings: Sequence[str] = ()
    can_look_inside = False
    at_half_precision: tuple[str, Reference] | None = None
    """If the module computes in a narrower type: that type, and the framework doing the same."""

    def prepare(self, function: Function, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        """A call that is ready to be made, so that timing it leaves out converting its inputs."""
        raise NotImplementedError

    def call_in_place(self, function: Function, inputs: Sequence[Array]) -> list[Array]:
        """Make a call that changes these very arrays, if the model changes its inputs."""
        return self.prepare(function, inputs)()

    def function_like(self, function: Function, inputs: Sequence[Array]) -> Function | None:
        """Describe a call of its own like another model's, if it has no fixed signature."""
        return None

    def random_ops(self, function: Function) -> list[str]:
        """The operations of a function that draw random numbers, where the framework can tell."""
        return []

    def look_inside(
        self, function: Function, inputs: Sequence[Array], replaces_nans: bool
    ) -> Inside | None:
        """Make a call while watching its operations. None if there is nothing to be learned."""
        raise NotImplementedError


class Frontend:
    """Turns one kind of source into the compiler's input, and loads it as a reference.

    Its methods raise `RefusedError` for what the user can put right.
    """

    has_stateless_models = False
    """No call changes a model, so one that is loaded can answer case after case."""

    def preload(self) -> None:
        """Load what every task needs, once for all children. It must be safe to fork after it."""

    def save(self, source: Source, out: Path) -> str | None:
        """Save one copy of a model that code builds under `out`, and give its name."""
        return None

    def signatures(self, source: Source) -> list[Function]:
        """The functions with their argument names. With none, they are read from the MLIR."""
        return []

    def convert(self, conversion: Conversion) -> Converted:
        raise NotImplementedError

    def load(self, source: Source) -> Reference:
        raise NotImplementedError

    def load_to_check(self, source: Source) -> Reference:
        """Load the model for its outputs, where being right matters and being quick does not."""
        return self.load(source)

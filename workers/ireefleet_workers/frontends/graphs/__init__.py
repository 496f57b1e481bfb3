"""Programs as graphs that can be cut, in a frontend's child. Each format has a module."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ireefleet_jobs.protocol.graphs import Graph, GraphValue, Operation, Piece
from ireefleet_jobs.tensors.types import Array, DType, TensorType

STEM = "small"
"""Of the file of a program that was cut out."""


@dataclass(frozen=True)
class Cut:
    """The pieces to cut out of a graph. `CutRequest` describes the fields."""

    pieces: Sequence[Piece]
    types: Mapping[int, TensorType]
    examples: Mapping[int, TensorType]
    constants: Mapping[int, Array]
    has_noise: bool

    def noise_for(self, dtype: DType | None) -> float:
        """The share by which a result may shrink. It never grows, which might overflow."""
        is_disturbed = self.has_noise and dtype and dtype.kind == "float" and dtype.size > 1
        return dtype.rtol / 2 if dtype and is_disturbed else 0.0


class ProgramGraph(ABC):
    """A subclass fills it in as it reads the program."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.values: list[GraphValue] = []
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.index_of: dict[Hashable, int] = {}
        """Of each value, by the format's own name or object for it."""

    def add_value(self, key: Hashable, value: GraphValue) -> int:
        self.index_of[key] = len(self.values)
        self.values.append(value)
        return self.index_of[key]

    def outline(self) -> Graph:
        return Graph(
            operations=tuple(self.operations),
            values=tuple(self.values),
            inputs=tuple(self.inputs),
            outputs=tuple(self.outputs),
        )

    @abstractmethod
    def write(self, cut: Cut, out: Path) -> tuple[str, list[str]]:
        """Write the pieces as one program. Gives its file's name, and the names of its inputs."""

    def operation_at(self, imported: Path, line: int) -> int | None:
        """A guess at the source of a line of the imported MLIR: importers keep the order."""
        with imported.open(errors="replace") as file:
            lines = [text[:2000] for _, text in zip(range(line), file, strict=False)]
        for spelling in dict.fromkeys(map(self.spelling_in_mlir, self.operations)):
            if lines and spelling in lines[-1]:
                earlier = sum(spelling in text for text in lines[:-1])
                alike = [
                    index
                    for index, each in enumerate(self.operations)
                    if self.spelling_in_mlir(each) == spelling
                ]
                return alike[min(earlier, len(alike) - 1)]
        return None

    def spelling_in_mlir(self, operation: Operation) -> str:
        return operation.op

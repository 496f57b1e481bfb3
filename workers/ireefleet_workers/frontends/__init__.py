"""One module for each kind of source, run in a warm child. A new one implements `Frontend`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ireefleet_jobs.job import Model
from ireefleet_jobs.signatures import Function
from ireefleet_jobs.tensors.types import Array


@dataclass(frozen=True)
class Source:
    """A model whose files are laid out in a folder."""

    model: Model
    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / self.model.name

    @property
    def stem(self) -> str:
        return Path(self.model.name).stem


class Reference:
    """A model loaded in its own framework, with fresh state."""

    engine: str
    """The framework, its version and the device that it uses."""

    def prepare(self, function: Function, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        """A call that is ready to be made, so that timing it leaves out converting its inputs."""
        raise NotImplementedError


class Frontend:
    """Raise `RefusedError` for what the user can put right."""

    def save(self, source: Source, out: Path) -> str | None:
        """For a model that code builds: save one copy under `out`, and give its name."""
        return None

    def signatures(self, source: Source) -> list[Function] | None:
        """The functions with their argument names. None: read them from the converted MLIR."""
        return None

    def convert(self, source: Source, out: Path) -> Path:
        """Write the compiler's input under `out`."""
        raise NotImplementedError

    def load(self, source: Source) -> Reference:
        raise NotImplementedError

"""TensorFlow: SavedModels of both kinds, and modules that a Python file builds."""

from pathlib import Path

from ireefleet_jobs.signatures import Function
from ireefleet_workers.frontends import Frontend, Reference, Source
from ireefleet_workers.frontends.tensorflow.building import save_copy
from ireefleet_workers.frontends.tensorflow.lowering import lower_saved_model
from ireefleet_workers.frontends.tensorflow.saved_model import SavedModel


class TensorFlow(Frontend):
    def __init__(self) -> None:
        self._latest: tuple[Path, SavedModel] | None = None

    def save(self, source: Source, out: Path) -> str | None:
        if source.path.is_dir():
            return None
        save_copy(source, out / source.stem)
        return source.stem

    def signatures(self, source: Source) -> list[Function]:
        return [export.function for export in self._opened(source).exports.values()]

    def convert(self, source: Source, out: Path) -> Path:
        path = out / f"{source.model.name}.mlir"
        path.write_text(lower_saved_model(self._opened(source)), encoding="utf-8")
        return path

    def load(self, source: Source) -> Reference:
        return SavedModel(source)

    def _opened(self, source: Source) -> SavedModel:
        """One load serves all the stages of an import, which changes no variable."""
        if self._latest is None or self._latest[0] != source.path:
            self._latest = source.path, SavedModel(source)
        return self._latest[1]


FRONTEND = TensorFlow()

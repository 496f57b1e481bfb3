"""TensorFlow: SavedModels of both kinds, Keras files, and modules that a Python file builds."""

from pathlib import Path

from ireefleet_jobs.spec.frontends import Route
from ireefleet_jobs.tensors.signatures import Function
from ireefleet_workers.frontends import Conversion, Converted, Frontend, Reference, Source
from ireefleet_workers.frontends.tensorflow.lowering import (
    lower_pinned,
    lower_stock,
    lower_through_xla,
)
from ireefleet_workers.frontends.tensorflow.saved_model import SavedModel, save_copy

_ROUTES = {Route.STOCK: lower_stock, Route.PINNED: lower_pinned, Route.XLA: lower_through_xla}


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

    def convert(self, conversion: Conversion) -> Converted:
        model = self._opened(conversion.source)
        path = conversion.write(_ROUTES[conversion.route](model, conversion))
        steps = ["object graph (V2)" if model.is_object_graph else "signatures (V1)"]
        if conversion.pins:
            types = (str(type) for pin in conversion.pins for type in pin.inputs)
            steps.append(f"sizes pinned to {', '.join(types)}")
        if conversion.route is Route.XLA:
            steps.append("variables frozen, lowered through XLA")
        return Converted(path, steps, warnings=model.warnings)

    def load(self, source: Source) -> Reference:
        return SavedModel(source)

    def _opened(self, source: Source) -> SavedModel:
        """Load the model, once for all the stages of an import, which changes no variable."""
        if self._latest is None or self._latest[0] != source.path:
            self._latest = source.path, SavedModel(source)
        return self._latest[1]


FRONTEND = TensorFlow()

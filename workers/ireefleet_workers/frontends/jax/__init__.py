"""JAX functions, through `jax.export`, with JAX as the reference."""

from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.types import Array, TensorType
from ireefleet_workers.frontends import Conversion, Converted, Frontend, Reference, Source
from ireefleet_workers.frontends.jax.exporting import SavedFunction, save_function, with_64_bits
from ireefleet_workers.frontends.tracing import TRACING_ADVICE, common_types
from ireefleet_workers.frontends.user_code import named_value, user_code
from ireefleet_workers.runner.wire import RefusedError


class Jax(Frontend):
    def preload(self) -> None:
        jax.config.update("jax_platforms", "cpu")

    def save(self, source: Source, out: Path) -> str | None:
        if not source.model.symbol:
            return None
        with user_code(source):
            if not callable(function := named_value(source)):
                raise RefusedError(
                    f"{source.model.symbol} is a {type(function).__name__}. Name a function."
                )
        with user_code(source, TRACING_ADVICE):
            save_function(
                function, source.model.input_types, path := out / f"{source.stem}.jaxexport"
            )
        return path.name

    def signatures(self, source: Source) -> list[Function]:
        saved = SavedFunction(source.path)
        inputs = zip(saved.input_names, common_types(list(saved.exports)), strict=True)
        outputs = zip(saved.output_names, common_types(saved.output_types), strict=True)
        return [
            Function(
                name="main",
                inputs=tuple(Argument.model_validate({"name": n, "type": t}) for n, t in inputs),
                outputs=tuple(Argument.model_validate({"name": n, "type": t}) for n, t in outputs),
            )
        ]

    def convert(self, conversion: Conversion) -> Converted:
        saved = SavedFunction(conversion.source.path)
        if not conversion.pins and len(saved.exports) > 1:
            raise RefusedError(
                "JAX traces a function for one set of shapes, and its cases have more."
            )
        types = conversion.pinned_types() if conversion.pins else next(iter(saved.exports))
        steps = [f"traced for {', '.join(map(str, types)) or 'no inputs'}", "exported as StableHLO"]
        return Converted(conversion.write(saved.export_for(types).mlir_module()), steps)

    def load(self, source: Source) -> Reference:
        return JaxReference(SavedFunction(source.path))


class JaxReference(Reference):
    def __init__(self, saved: SavedFunction) -> None:
        self._saved, self.engine = saved, f"JAX {jax.__version__} on CPU"

    def prepare(self, function: Function, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        export = self._saved.export_for(tuple(map(TensorType.of, inputs)))
        compiled, avals = jax.jit(export.call), (*export.in_avals, *export.out_avals)
        with with_64_bits(avals):
            arrays = [jax.numpy.array(each) for each in inputs]

        def call() -> list[Array]:
            with with_64_bits(avals):
                return [np.asarray(each) for each in compiled(*arrays)]

        return call


FRONTEND = Jax()

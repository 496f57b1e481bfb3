"""A call in the words of `iree-run-module`, which `iree-benchmark-module` shares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ireefleet_jobs.comparison import Tolerance, bounds_for
from ireefleet_jobs.run_flags import spell_thresholds
from ireefleet_jobs.signatures import Argument, Function
from ireefleet_jobs.tasks import BoundCall, Execution
from ireefleet_jobs.tensors.literals import show_element
from ireefleet_jobs.tensors.sources import Ignored, Opener, Tensor
from ireefleet_jobs.tensors.types import DTYPES, Array, TensorType


@dataclass
class StockCall:
    """Gathers the tensors that its flags name, by file name."""

    open: Opener
    call: BoundCall
    built: Function
    prefix: str = ""
    files: dict[str, Callable[[], Array]] = field(default_factory=dict)

    def input_flags(self) -> list[str]:
        arguments = (*self.built.inputs, *[Argument()] * len(self.call.inputs))
        return [
            f"--function={self.built.name}",
            *(
                f"--input={self._spell(f'input_{i}', t, arguments[i])}"
                for i, t in enumerate(self.call.inputs)
            ),
        ]

    def expectation_flags(self) -> list[str]:
        expected = self.call.expect or ()
        arguments = (*self.built.outputs, *[Argument()] * len(expected))
        return [
            "--expected_output="
            + (
                "(ignored)"
                if isinstance(t, Ignored)
                else self._spell(f"expected_{i}", t, arguments[i], is_output=True)
            )
            for i, t in enumerate(expected)
        ]

    def tolerance_flags(self, tolerance: Tolerance, conversions: Mapping[str, str]) -> list[str]:
        """The tool has one threshold for each type, so the widest among the outputs serves."""
        if tolerance.thresholds is not None and tolerance.rtol is None and tolerance.atol is None:
            return spell_thresholds(tolerance.thresholds)
        widest: dict[str, float] = {}
        for tensor in self.call.expect or ():
            if not isinstance(tensor, Ignored) and not (dtype := tensor.type.dtype).is_exact:
                built = DTYPES[conversions.get(dtype.name, dtype.name)]
                bounds = bounds_for(
                    tensor.load(self.open), tolerance, max(dtype, built, key=lambda d: d.rtol)
                )
                for key, value in ((built.name, bounds.atol), ("rtol", bounds.rtol)):
                    widest[key] = max(value, widest.get(key, 0))
        return spell_thresholds(widest)

    def _spell(
        self, stem: str, tensor: Tensor, argument: Argument, *, is_output: bool = False
    ) -> str:
        own = tensor.type.dtype
        dtype = argument.type.dtype if argument.type else own
        is_demoted = dtype.kind == own.kind and dtype.size < own.size
        dtype = dtype if is_demoted or not is_output else own  # A wrong type must stay wrong.

        def load() -> Array:
            with np.errstate(over="ignore"):
                return tensor.load(self.open).astype(dtype.numpy, copy=False)

        if argument.scalar:
            value = load().flat[0]
            return show_element(value) if dtype.is_exact else repr(float(value))
        self.files[name := f"{self.prefix}{stem}.bin"] = load
        return f"{TensorType(tensor.type.shape, dtype)}=@{name}".replace("ui", "i", 1)


def parameter_files(execution: Execution) -> dict[str, str]:
    """Digests by file name, in the order of `execution.parameters`."""
    return {f"parameters_{i}.{p.format}": p.digest for i, p in enumerate(execution.parameters)}


def module_flags(execution: Execution, device: str) -> list[str]:
    scopes = (f"{each.scope}=" if each.scope else "" for each in execution.parameters)
    parameters = [
        f"--parameters={s}{n}" for s, n in zip(scopes, parameter_files(execution), strict=True)
    ]
    return [f"--device={device}", *parameters, "--module=module.vmfb"]

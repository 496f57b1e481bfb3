"""A call in the words of `iree-run-module`, which `iree-benchmark-module` shares."""

from collections.abc import Iterator
from dataclasses import dataclass

from ireefleet_jobs.protocol.calls import BoundCall, Execution
from ireefleet_jobs.tensors.literals import show_element
from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.sources import Opener, Tensor, is_buffer
from ireefleet_jobs.tensors.types import DType


@dataclass(frozen=True)
class StockCall:
    call: BoundCall
    built: Function
    prefix: str = ""
    """Of the names of its files."""

    def input_flags(self, open: Opener) -> list[str]:
        flags = [f"--function={self.built.name}"]
        for name, tensor, dtype, is_scalar in self.inputs():
            if is_scalar:
                value = tensor.load(open).astype(dtype.numpy).flat[0]
                spelled = show_element(value) if dtype.is_exact else repr(float(value))
            else:
                spelled = f"{tensor.type.with_dtype(dtype)}".replace("ui", "i") + f"=@{name}"
            flags.append(f"--input={'&' * is_buffer(tensor)}{spelled}")
        return flags

    def input_files(self) -> dict[str, tuple[Tensor, DType]]:
        """What the flags name: each tensor, with the element type that the module takes."""
        return {name: (t, dtype) for name, t, dtype, is_scalar in self.inputs() if not is_scalar}

    def inputs(self) -> Iterator[tuple[str, Tensor, DType, bool]]:
        """Each one's file name, tensor and element type, and whether it is a plain number."""
        arguments = (*self.built.inputs, *[Argument()] * len(self.call.inputs))
        for index, (tensor, argument) in enumerate(zip(self.call.inputs, arguments, strict=False)):
            dtype = (argument.type or tensor.type).dtype
            yield f"{self.prefix}input_{index}.bin", tensor, dtype, argument.scalar


def parameter_files(execution: Execution) -> dict[str, str]:
    """Digests by file name, in the order of `execution.parameters`."""
    return {f"parameters_{i}.{p.format}": p.digest for i, p in enumerate(execution.parameters)}


def module_flags(execution: Execution, device: str) -> list[str]:
    scopes = (f"{each.scope}=" if each.scope else "" for each in execution.parameters)
    parameters = [
        f"--parameters={s}{n}" for s, n in zip(scopes, parameter_files(execution), strict=True)
    ]
    return [f"--device={device}", *parameters, "--module=module.vmfb"]

"""The suite's inputs and right outputs.

Its numbers are small integers, which every device computes exactly in any order. So outputs must
be equal, and no tolerance can put a sound device in quarantine.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ireefleet_workers.runner.wire import Buffer, Header

_ELEMENTS = {"float32": 0x21000020, "int32": 0x10000020}


def _cases() -> dict[str, tuple[list[Any], Any]]:
    ramp = np.arange(32 * 32, dtype=np.int32).reshape(32, 32)
    x, y = (ramp % 13 - 6).astype(np.float32), (ramp % 7 - 3).astype(np.float32)
    rows = ramp.reshape(256, 4)
    return {
        "multiply_add": ([x, y], x * y + x),
        "matmul": ([x, y], (x[:, :, None] * y).sum(axis=1)),
        "row_sums": ([rows], rows.sum(axis=1, dtype=np.int32)),
    }


def suite_calls() -> tuple[list[Header], list[Buffer]]:
    """Give the suite's calls as a runner takes them, with the bytes of their inputs."""
    calls, buffers = [], list[Buffer]()
    for name, (inputs, output) in _cases().items():
        described = [
            {"shape": a.shape, "element": _ELEMENTS[a.dtype.name], "file": f"input_{i}.bin"}
            for i, a in enumerate(inputs)
        ]
        outputs = [{"element": _ELEMENTS[output.dtype.name]}]
        calls.append({"function": name, "inputs": described, "outputs": outputs})
        buffers += [array.tobytes() for array in inputs]
    return calls, buffers


def fault_in(outputs: Sequence[Buffer]) -> str:
    """What is wrong with a runner's outputs; empty if nothing is."""
    for (name, (_, want)), data in zip(_cases().items(), outputs, strict=True):
        got = np.frombuffer(data, want.dtype)
        if got.size != want.size:
            return f"{name} gave {got.size} values, not {want.size}"
        if len(wrong := np.flatnonzero(got != want.ravel())):
            first = f"{got[wrong[0]]} for {want.ravel()[wrong[0]]} at {wrong[0]}"
            return f"{name} gave {len(wrong)} wrong values of {want.size}, the first {first}"
    return ""

"""An ONNX model of over 2 GiB with its weights outside the graph: time, and peak memory.

PYTHONPATH=tests/helpers python benchmarks/large_model.py

The memory is that of all the command's processes together, with each shared page counted once.
It includes the mapped pages of files, which the system could take back.
"""

import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import psutil
from support import Cli, processes_of

LAYERS, WIDTH = 10, 7680


def write_model(folder):
    """Layer by layer, so that this process never holds the weights."""
    nodes = " ".join(f"m{n} = MatMul(x{n}, w{n}) x{n + 1} = Tanh(m{n})" for n in range(LAYERS))
    signature = f"(float[2, {WIDTH}] x0) => (float[2, {WIDTH}] x{LAYERS})"
    header = '<ir_version: 8, opset_import: ["": 17]>'
    model = onnx.parser.parse_model(f"{header} main {signature} {{ {nodes} }}")
    with (folder / "weights.data").open("wb") as file:
        for n in range(LAYERS):
            values = np.random.default_rng(n).standard_normal((WIDTH, WIDTH), np.float32)
            tensor = model.graph.initializer.add(name=f"w{n}", dims=values.shape, data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": "weights.data", "offset": file.tell(), "length": values.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            (values / np.float32(WIDTH**0.5)).tofile(file)
        size = file.tell()
    onnx.save(model, folder / "large.onnx")
    return size


def memory_of(home):
    total = 0
    for process in processes_of(home):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size, cli = write_model(folder), Cli(folder / "home", folder)
        start, peak, command = time.monotonic(), 0, cli.start("run", "large.onnx")
        while command.poll() is None:
            peak = max(peak, memory_of(cli.home))
            time.sleep(0.1)
        print(cli.finish(command).stdout)
        print(
            f"{size / 2**30:.2f} GiB in {time.monotonic() - start:.0f} s; the peak is "
            f"{peak / 2**30:.2f} GiB, {peak / size:.2f}× its size"
        )


if __name__ == "__main__":
    main()

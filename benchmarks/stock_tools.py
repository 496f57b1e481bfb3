"""A suite's cases with IREE's own tools and nothing else. Prints each one's verdict and module.

python benchmarks/stock_tools.py shell-out|floor CASES.json CONFIG...
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyjson5

FLAG_FILE = "run_module_io_flags.txt"
SLOTS = len(os.sched_getaffinity(0))
_IREE = Path(sysconfig.get_path("platlib"), "iree")
TOOLS = {
    "shell-out": [
        [Path(sys.executable).with_name(name)] for name in ("iree-compile", "iree-run-module")
    ],
    "floor": [
        [_IREE / "compiler/_mlir_libs/iree-compile", "--mlir-disable-threading"],
        [_IREE / "_runtime_libs/iree-run-module"],
    ],
}


def run_case(tools, case, keys):
    """The step that fails, if any; the module's digest; and the compiler's first error."""

    def call(*command):
        try:
            return subprocess.run(command, cwd=case, capture_output=True, timeout=120)
        except subprocess.TimeoutExpired:
            return subprocess.CompletedProcess(command, 1, b"", b"")

    with tempfile.TemporaryDirectory() as scratch:
        module, (source,) = Path(scratch, "module.vmfb"), Path(case).glob("*.mlir*")
        compiled = call(*tools[0], source.name, *keys["iree_compile_flags"], "-o", module)
        if compiled.returncode:
            error = re.search(r"error: (.{1,100})", compiled.stderr.decode(errors="replace"))
            return "compile", None, error[1] if error else ""
        digest = f"sha256:{hashlib.sha256(module.read_bytes()).hexdigest()}"
        running = (f"--module={module}", *keys["iree_run_module_flags"], f"--flagfile={FLAG_FILE}")
        return "verify" if call(*tools[1], *running).returncode else None, digest, ""


def main(kind, listing, *configs):
    cases = json.loads(Path(listing).read_text())
    with ThreadPoolExecutor(SLOTS) as pool:
        settings = [pyjson5.decode(Path(config).read_text()) for config in configs]
        found = [
            {case: pool.submit(run_case, TOOLS[kind], case, keys) for case in cases}
            for keys in settings
        ]
    print(json.dumps([{case: future.result() for case, future in each.items()} for each in found]))


if __name__ == "__main__":
    main(*sys.argv[1:])

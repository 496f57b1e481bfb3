"""Helpers that tests share."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from ireefleet import Case, JobSpec, Program, Target
from ireefleet_jobs.tensors.spelling import TensorReader
from ireefleet_workers.base.software import installed_toolchain

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "cases"
EXAMPLES = ROOT / "jobs" / "examples"
IREEFLEET = str(Path(sys.executable).with_name("ireefleet"))


def require(is_present, what):
    """Skip a test that lacks something. CI installs it all, so there a lack is a failure."""
    if not is_present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


NEEDS_TFLITE = pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="TFLite needs Python 3.13 or older"
)


def eventually(condition, seconds=60, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return value


def adds(constant, type="2xf32"):
    """MLIR that adds a constant: each constant is another program to compile."""
    op = "arith.addf" if "f" in type else "arith.addi"
    return f"""func.func @main(%x: tensor<{type}>) -> tensor<{type}> {{
      %c = arith.constant dense<{constant}> : tensor<{type}>
      %0 = {op} %x, %c : tensor<{type}>
      return %0 : tensor<{type}>
    }}"""


def matmul(rows, size=256):
    left, right = f"tensor<{rows}x{size}xf32>", f"tensor<{size}x{size}xf32>"
    return f"""func.func @main(%a: {left}, %b: {right}) -> {left} {{
      %0 = stablehlo.dot %a, %b : ({left}, {right}) -> {left}
      return %0 : {left}
    }}"""


def needing(rows):
    """MLIR whose temporary buffer takes 4 KiB for each row."""
    wide, narrow = f"tensor<{rows}x1024xf32>", f"tensor<{rows}x1xf32>"
    return f"""func.func @main(%a: {narrow}, %b: tensor<1x1024xf32>, %c: tensor<1024x1xf32>)
        -> {narrow} {{
      %0 = stablehlo.dot %a, %b : ({narrow}, tensor<1x1024xf32>) -> {wide}
      %1 = util.optimization_barrier %0 : {wide}
      %2 = stablehlo.dot %1, %c : ({wide}, tensor<1024x1xf32>) -> {narrow}
      return %2 : {narrow}
    }}"""


def job_of(source, *cases, target=(), program=None, **settings):
    cases = [Case(**case) for case in cases]
    targets = [Target(**each) for each in ([target] if isinstance(target, dict) else target)]
    return JobSpec(
        program=[Program(source=source, case=cases, **program or {})], target=targets, **settings
    )


def only(report):
    (result,) = report.results
    return result


def stock_tools():
    """The folders of IREE's own programs. The wrappers beside Python each take longer to start."""
    toolchain = installed_toolchain()
    return [toolchain.compiler.parent, toolchain.tool("iree-run-module").parent]


def repeat(fleet, result):
    with tempfile.TemporaryDirectory() as folder:
        fleet.reproduce(result.id, folder)
        path = ":".join(map(str, [*stock_tools(), Path(sys.executable).parent, os.environ["PATH"]]))
        return subprocess.run(
            [f"{folder}/repro.sh"], env={"PATH": path}, capture_output=True, text=True
        )


def identity(types):
    """It returns what it is given, so that the test chooses each output."""
    values = ", ".join(f"%{chr(97 + n)}" for n in range(len(types)))
    arguments = ", ".join(f"%{chr(97 + n)}: {type}" for n, type in enumerate(types))
    listed = ", ".join(types)
    return f"func.func @main({arguments}) -> ({listed}) {{\n return {values} : {listed}\n}}"


@contextmanager
def http_server(handler):
    """Gives its address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def those_of(processes, holds):
    """The processes of which this holds. Any may end while it is asked, and is then left out."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if holds(process):
                found.append(process)
    return found


def runners_among(processes):
    """Without the fork server, whose command line they share."""
    forked = those_of(
        processes, lambda each: "ireefleet_workers.runner" in " ".join(each.cmdline())
    )
    return those_of(forked, lambda each: each.is_running() and each.parent() in forked)


def processes_of(home):
    """All that a command with this home started: they inherit its folder for temporary files."""
    folder = temporary_folder(home)
    return those_of(psutil.process_iter(), lambda each: each.environ().get("TMPDIR") == folder)


def temporary_folder(home):
    (folder := Path(f"{home}-tmp")).mkdir(exist_ok=True)
    return str(folder)


def apart(home):
    """The environment that gives a home's processes temporary files and locks of their own."""
    return dict.fromkeys(("TMPDIR", "IREEFLEET_LOCKS"), temporary_folder(home))


@dataclass
class Cli:
    """The installed command, on a home of its own."""

    home: Path
    cwd: Path

    def environment(self, more=None):
        return {"IREEFLEET_HOME": str(self.home)} | apart(self.home) | (more or {})

    def start(self, *arguments, prefix=(), program=IREEFLEET, env=None):
        return subprocess.Popen(
            [*prefix, program, *map(str, arguments)],
            cwd=self.cwd,
            env=os.environ | self.environment(env),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json", "-").stdout)

    @staticmethod
    def finish(process):
        stdout, stderr = process.communicate(timeout=240)
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def read_tensor(text, find):
    return TensorReader([text], find).read(text)[0]

"""An IREE test suite through ireefleet, beside its own way of running and the bare native tools.

PYTHONPATH=tests python benchmarks/suite.py SUITE CONFIG [-k TEXT]

Every contender has as many slots as this machine has cores. It also checks that each case gets the
stock tools' verdict, and that each module has the bytes that they give.
"""

import argparse
import compileall
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import iree.compiler
import iree.runtime
import pyjson5
from machine import Gauge
from services import Server
from support import IREEFLEET, adds

from ireefleet_workers.software import installed_toolchain

FLAG_FILE = "run_module_io_flags.txt"
SLOTS = len(os.sched_getaffinity(0))
ON_THE_PATH = [
    [str(Path(sys.executable).with_name(n))] for n in ("iree-compile", "iree-run-module")
]
NATIVE = [
    [str(installed_toolchain().compiler), "--mlir-disable-threading"],
    [str(installed_toolchain().tool("iree-run-module"))],
]


GAUGE = Gauge()


def note(what, start):
    print(f"[{what}: {time.monotonic() - start:.1f} s, {GAUGE.since(start)}]", flush=True)


def further_configs(first, folder):
    """The first at another optimisation level, and one for Vulkan."""
    keys = pyjson5.decode(first.read_text())
    more = {
        "cpu_O2": ([*keys["iree_compile_flags"], "--iree-opt-level=O2"], ["--device=local-task"]),
        "vulkan": (["--iree-hal-target-device=vulkan"], ["--device=vulkan"]),
    }
    for name, (compiling, running) in more.items():
        config = {"iree_compile_flags": compiling, "iree_run_module_flags": running}
        (folder / f"{name}.json").write_text(json.dumps(config))
        yield folder / f"{name}.json"


def stock_case(tools, case, keys, scratch):
    """The step that fails, if any, and the module's digest."""

    def fails(*command):
        try:
            return subprocess.run(command, cwd=case, capture_output=True, timeout=60).returncode
        except subprocess.TimeoutExpired:
            return True

    module, (source,) = scratch / f"{abs(hash(case))}.vmfb", case.glob("*.mlir*")
    if fails(*tools[0], source.name, *keys["iree_compile_flags"], "-o", module):
        return "compile", None
    digest = f"sha256:{hashlib.sha256(module.read_bytes()).hexdigest()}"
    running = (f"--module={module}", *keys["iree_run_module_flags"], f"--flagfile={FLAG_FILE}")
    return "verify" if fails(*tools[1], *running) else None, digest


def stock(tools, cases, config, scratch):
    keys, start = pyjson5.decode(config.read_text()), time.monotonic()
    with ThreadPoolExecutor(SLOTS) as pool:
        found = list(pool.map(lambda case: stock_case(tools, case, keys, scratch), cases))
    note(f"{'floor' if tools is NATIVE else 'shell-out'}, {config.stem}", start)
    return time.monotonic() - start, dict(zip(cases, found, strict=True))


def product(*arguments):
    start = time.monotonic()
    done = subprocess.run([IREEFLEET, "run", *arguments, "--json=-"], capture_output=True)
    if time.monotonic() - start > 30:
        note("ireefleet", start)
    return time.monotonic() - start, json.loads(done.stdout)


def differences(report, suite, by_config):
    """Against the stock tools: the results with another verdict, and those with other bytes."""
    targets = list(dict.fromkeys(result["target"] for result in report["results"]))
    verdicts, modules = [], []
    for result in report["results"]:
        step, digest = by_config[targets.index(result["target"])][suite / result["program"]]
        name = f"{result['program']} on {result['target']}"
        if step != (None if result["outcome"] == "passed" else result["step"]):
            verdicts.append(f"{name}: {result['outcome']}, but the stock tools fail at {step}")
        if digest != result["artifact"]:
            modules.append(f"{name}: other bytes")
    counts = (
        f"of {len(report['results'])}, {len(verdicts)} verdicts and {len(modules)} modules differ"
    )
    return "\n    ".join([counts, *verdicts[:20], *modules[:20]])


def small_file(server, scratch):
    """The median of what a new file takes more through the server than with the native tools."""
    extra = []
    for number in range(9):
        (case := scratch / f"small{number}").mkdir()
        (case / "model.mlir").write_text(adds(f"{number}.0"))
        (case / FLAG_FILE).write_text("--input=2xf32=1 2")
        flags = ["--iree-hal-target-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=host"]
        keys, start = {"iree_compile_flags": flags, "iree_run_module_flags": []}, time.monotonic()
        assert stock_case(NATIVE, case, keys, scratch)[0] is None
        native = time.monotonic() - start
        seconds, report = product(case / "model.mlir", "--input=2xf32=1 2", *server)
        assert report["steps"]["compile"] == {"ran": 1, "cached": 0}
        extra.append(seconds - native)
    return statistics.median(extra)


def main(suite, config, text, scratch):
    def say(line):
        print(line, flush=True)

    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for package in (iree.compiler, iree.runtime):
        compileall.compile_dir(package.__path__[0], quiet=1)
    cases = sorted(
        p.parent for p in suite.rglob(FLAG_FILE) if text in str(p.parent.relative_to(suite))
    )
    configs = [config, *further_configs(config, scratch)]
    one = [suite, "--config", config, *(["-k", text] if text else [])]

    floor, _ = stock(NATIVE, cases, config, scratch)
    empty, report = product(*one, "--home", scratch / "one")
    shell, found = stock(ON_THE_PATH, cases, config, scratch)
    say(f"{len(cases)} cases, {SLOTS} slots. Floor {floor:.1f} s; shell-out {shell:.1f} s")
    say(f"Empty store: {empty:.1f} s, {empty / floor:.2f}× the floor, {shell / empty:.2f}× faster")
    say(f"  {report['state']}; {differences(report, suite, [found])}")

    def again(name, *where):
        runs = [product(*one, *where) for _ in range(5)]
        seconds = statistics.median(seconds for seconds, _ in runs)
        verified = runs[-1][1]["steps"]["verify"]
        say(f"Again, {name}: {seconds:.2f} s, {shell / seconds:.0f}× faster; verify {verified}")

    again("embedded", "--home", scratch / "one")
    with Server(scratch / "one") as server:
        remote = ("--server", server.url, "--token", server.TOKEN)
        again("through a server", *remote)
        say(f"One small new file through it: {small_file(remote, scratch):+.2f} s")

    more = [stock(ON_THE_PATH, cases, each, scratch) for each in configs[1:]]
    shell += sum(seconds for seconds, _ in more)
    seconds, report = product(
        *one, *(f"--config={c}" for c in configs[1:]), "--home", scratch / "three"
    )
    say(f"Three configs: {seconds:.1f} s beside {shell:.1f} s, {shell / seconds:.2f}× faster")
    say(f"  {differences(report, suite, [found, *(each for _, each in more)])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("config", type=Path)
    parser.add_argument("-k", default="")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(given.suite.resolve(), given.config.resolve(), given.k, Path(folder))

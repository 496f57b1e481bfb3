"""An IREE test suite through ireefleet, beside its own way of running and the bare native tools.

PYTHONPATH=tests/helpers python benchmarks/suite.py SUITE CONFIG [OPTIONS]

Each way has as many slots as this machine has cores. It also checks that each case gets the stock
tools' verdict, module and compile error, and exits with 1 if not.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import iree.compiler
import iree.runtime
import pyjson5
from services import Server
from stock_tools import FLAG_FILE, SLOTS, TOOLS, run_case
from support import IREEFLEET, adds
from turns import TimedCommand, in_turns

STOCK = (sys.executable, Path(__file__).with_name("stock_tools.py"))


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


def product(*arguments):
    start = time.monotonic()
    done = subprocess.run([IREEFLEET, "run", *arguments, "--json=-"], capture_output=True)
    return time.monotonic() - start, json.loads(done.stdout)


def differences(report, suite, by_config):
    """Against the stock tools: the results with another verdict, other bytes or another error.

    Prints them, and gives their number. A case with no result counts.
    """
    targets = list(dict.fromkeys(result["target"] for result in report["results"]))
    verdicts, modules = [], []
    for result in report["results"]:
        stock = by_config[targets.index(result["target"])]
        step, digest, error = stock[str(suite / result["program"])]
        name = f"{result['program']} on {result['target']}"
        if step != (None if result["outcome"] == "passed" else result["step"]):
            verdicts.append(f"{name}: {result['outcome']}, but the stock tools fail at {step}")
        elif error not in result["message"]:
            verdicts.append(f"{name}: the stock compiler says '{error}'")
        if digest != result["artifact"]:
            modules.append(f"{name}: other bytes")
    expected = sum(map(len, by_config))
    missing = abs(expected - len(report["results"]))
    counts = f"{len(verdicts)} verdicts and {len(modules)} modules differ, {missing} are missing"
    print(f"  Of {expected}, {counts}", *verdicts[:20], *modules[:20], sep="\n    ")
    return len(verdicts) + len(modules) + missing


def small_file(_suite, _config, _listing, _chosen, scratch, _runner):
    """A new file with no server, beside the two stock tools from the PATH, in 15 pairs."""
    flags = ["--iree-hal-target-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=host"]
    keys = {"iree_compile_flags": flags, "iree_run_module_flags": []}
    home = ("--home", scratch / "small")
    pairs = []
    for number in range(16):
        (case := scratch / f"small{number}").mkdir()
        (case / "model.mlir").write_text(adds(f"{number}.0"))
        (case / FLAG_FILE).write_text("--input=2xf32=1 2")
        start = time.monotonic()
        assert run_case(TOOLS["shell-out"], case, keys)[0] is None
        stock = time.monotonic() - start
        seconds, report = product(case / "model.mlir", "--input=2xf32=1 2", *home)
        assert report["steps"]["compile"] == {"ran": 1, "cached": 0}
        pairs.append((seconds / stock, seconds, stock))
    first, *pairs = pairs  # The first one also makes the store and checks the devices.
    ratio, ours, stock = (statistics.median(column) for column in zip(*pairs, strict=True))
    print(f"One small new file: {ours:.2f} s beside {stock:.2f} s, {ratio:.2f}×")
    print(f"  The first in a new home: {first[0]:.2f}×")
    return 0


def own_runner(runner, suite, config, listing, scratch):
    """The suite's own pytest runner, on a copy, since it writes modules beside the cases."""
    copy = scratch / "copy"
    for case in map(Path, json.loads(listing.read_text())):
        shutil.copytree(case, copy / case.relative_to(suite), copy_function=shutil.copyfile)
        (copy / case.relative_to(suite)).chmod(0o755)
    shutil.copyfile(runner, copy / "conftest.py")
    tools = Path(sys.executable).parent
    pytest = (tools / "pytest", copy, f"--numprocesses={SLOTS}", "--quiet", "--tb=no")
    return ["env", f"PATH={tools}:{os.defpath}", *pytest, "--config-files", config]


def one_config(suite, config, listing, chosen, scratch, runner):
    arguments, home = (suite, "--config", config, *chosen), ("--home", scratch / "one")
    floor = TimedCommand([*STOCK, "floor", listing, config])
    ours = TimedCommand([IREEFLEET, "run", *arguments, *home, "--json=-"])
    if runner:
        usual = TimedCommand(own_runner(runner, suite, config, listing, scratch), 1.8)
    else:
        usual = TimedCommand([*STOCK, "shell-out", listing, config], 1.7)
    in_turns(floor, ours, usual)
    if runner:
        print(f"The suite's runner: {usual.output.decode().splitlines()[-1]}")
    print(
        f"Floor {floor.seconds:.1f} s; {'runner' if runner else 'shell-out'} {usual.seconds:.1f} s"
    )
    print(
        f"Empty store: {ours.seconds:.1f} s, {ours.seconds / floor.seconds:.2f}× the floor, "
        f"{usual.seconds / ours.seconds:.2f}× faster"
    )
    stock = json.loads(floor.output)
    differing = differences(json.loads(ours.output), suite, stock)

    def again(name, *where):
        runs = [product(*arguments, *where) for _ in range(5)]
        seconds, steps = statistics.median(seconds for seconds, _ in runs), runs[-1][1]["steps"]
        return f"Again, {name}: {seconds:.2f} s, {usual.seconds / seconds:.0f}× faster; {steps}"

    print(again("with no server", *home))
    with Server(scratch / "one") as server:
        print(again("through a server", "--server", server.url, "--token", server.TOKEN))
    print("From an empty store on Ray:")
    _, on_ray = product(*arguments, "--home", scratch / "ray", "--executor=ray")
    return differing + differences(on_ray, suite, stock)


def three_configs(suite, config, listing, chosen, scratch, _runner):
    configs = [config, *further_configs(config, scratch)]
    options = (*(f"--config={each}" for each in configs), *chosen, "--home", scratch / "three")
    shell = TimedCommand([*STOCK, "shell-out", listing, *configs], 2.2)
    in_turns(ours := TimedCommand([IREEFLEET, "run", suite, *options, "--json=-"]), shell)
    ratio = shell.seconds / ours.seconds
    print(f"Three configs: {ours.seconds:.1f} s beside {shell.seconds:.1f} s, {ratio:.2f}× faster")
    return differences(json.loads(ours.output), suite, json.loads(shell.output))


def confinement(suite, config, listing, chosen, scratch, _runner):
    """What confining the children costs, and that it changes no verdict and no module.

    A second run with no confinement shows how far two equal runs differ.
    """
    modes = {"off": "off", "default": "default", "off again": "off"}
    runs = {
        name: TimedCommand(
            [
                *("env", f"IREEFLEET_CONFINE={mode}", IREEFLEET, "run", suite, *chosen),
                *("--config", config, "--home", scratch / f"confine-{index}", "--json=-"),
            ]
        )
        for index, (name, mode) in enumerate(modes.items())
    }
    in_turns(*runs.values())
    found = {
        mode: {
            (result["program"], result["outcome"], result["step"], result["artifact"])
            for result in json.loads(run.output)["results"]
        }
        for mode, run in runs.items()
    }
    for mode, run in runs.items():
        cost, changed = run.seconds / runs["off"].seconds - 1, found["off"] - found[mode]
        print(f"Confinement {mode}: {run.seconds:.1f} s, {cost:+.1%}, {len(changed)} differ")
        for each in sorted(found[mode] - found["off"]):
            print("  It has", *each)
    ratio = 2 * runs["default"].seconds / (runs["off"].seconds + runs["off again"].seconds)
    print(f"Confinement takes {ratio:.3f}× the mean time of the two runs without it")
    return sum(len(found["off"] ^ each) for each in found.values())


def main():
    parts = {
        "small": small_file,
        "one": one_config,
        "three": three_configs,
        "confinement": confinement,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=lambda path: Path(path).resolve())
    parser.add_argument("config", type=lambda path: Path(path).resolve())
    parser.add_argument("--every", type=int, default=1, help="Take only every nth case.")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--runner", help="The suite's own conftest.py, in place of shell-out.")
    given = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for package in (iree.compiler, iree.runtime):
        compileall.compile_dir(package.__path__[0], quiet=1)
    cases = sorted(path.parent for path in given.suite.rglob(FLAG_FILE))[:: given.every]
    chosen = ("-k", " or ".join(f"/{case.name}/" for case in cases)) if given.every > 1 else ()
    print(f"{len(cases)} cases, {SLOTS} slots")
    with tempfile.TemporaryDirectory() as folder:
        (listing := Path(folder, "cases.json")).write_text(json.dumps(list(map(str, cases))))
        differing = [
            parts[name](given.suite, given.config, listing, chosen, Path(folder), given.runner)
            for name in ([given.only] if given.only else parts)
        ]
    return any(differing)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())

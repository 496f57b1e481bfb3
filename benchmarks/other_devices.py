"""Build folders, qemu and boards, each beside the plain way. Builds and boards are stand-ins.

PYTHONPATH=tests/helpers python benchmarks/other_devices.py suite SUITE CONFIG
PYTHONPATH=tests/helpers python benchmarks/other_devices.py board

`suite` runs an IREE test suite with a build folder, beside the bare native tools, and exits with 1
if a verdict or a module differs. It then breaks the build's runtime, and last runs the suite for
aarch64 under qemu. `board` times a warm case over ssh, beside a bare ssh command.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pyjson5
from boards import Board, lay_out_build, replace_program
from stock_tools import FLAG_FILE
from suite import STOCK, differences, product
from support import IREEFLEET, adds, eventually, job_of
from turns import TimedCommand, in_turns

from ireefleet import Fleet

CASES = 40


def with_a_build(suite, config, scratch):
    cases = sorted(str(path.parent) for path in suite.rglob(FLAG_FILE))
    (listing := scratch / "cases.json").write_text(json.dumps(cases))
    build, home = lay_out_build(scratch / "build"), ("--home", scratch / "home")
    adding = [IREEFLEET, "toolchain", "add", "mine", build, *home]
    arguments = (suite, "--config", config, "--toolchain", "mine", *home)
    subprocess.run(adding, check=True, capture_output=True)
    floor = TimedCommand([*STOCK, "floor", listing, config])
    in_turns(floor, ours := TimedCommand([IREEFLEET, "run", *arguments, "--json=-"]))
    ratio = ours.seconds / floor.seconds
    print(f"A build: {ours.seconds:.1f} s beside {floor.seconds:.1f} s, {ratio:.2f}× the floor")
    report = json.loads(ours.output)
    differing = differences(report, suite, json.loads(floor.output))

    replace_program(build / "tools/iree-run-module", "exit 0")
    subprocess.run(adding, check=True, capture_output=True)
    outcomes = Counter(each["outcome"] for each in product(*arguments)[1]["results"])
    print(f"With an iree-run-module that does nothing: {dict(outcomes)}")
    return report, differing + outcomes["passed"]


def under_qemu(suite, config, scratch, on_x86):
    keys = pyjson5.decode(config.read_text())
    keys["iree_compile_flags"].append("--iree-llvmcpu-target-triple=aarch64-linux-gnu")
    (for_arm := scratch / "aarch64.json").write_text(json.dumps(keys))
    seconds, report = product(suite, "--config", for_arm, "--emulate", "--home", scratch / "home")
    results = report["results"]
    print(f"Under qemu: {seconds:.0f} s, {dict(Counter(each['outcome'] for each in results))}")
    print(f"  {sum(each['emulated'] for each in results)} ran, and are marked as emulated")
    for theirs, ours in zip(on_x86["results"], results, strict=True):
        if (theirs["outcome"], theirs["step"]) != (ours["outcome"], ours["step"]):
            print(f"  {ours['program']}: {theirs['outcome']} on x86, and {ours['outcome']} here")
            print(f"    {(ours['message'] or theirs['message'])[:400]}")


def over_ssh(scratch, cpu):
    """One case at a time, from the node's taking it to its verdict."""
    with closing(Board(scratch / "board", cpu=cpu)) as board:
        (attach := scratch / "boards.toml").write_text(board.entry())
        case = {"inputs": ["2xf32=1 2"], "expect": ["2xf32=2 3"]}
        job = job_of(adds(1.0), case, target={"on": {"name": board.name}})
        with Fleet(home=scratch / "home", attach=attach) as fleet:

            def ours():
                (result,) = fleet.submit(job).wait().results
                assert result.outcome == "passed", result.message
                return fleet.logs(result.id)[-1].seconds

            ours()
            tool = next(path for path in board.cached() if path.name == "iree-run-module")
            module = max(board.home.rglob("file.vmfb"), key=lambda path: path.stat().st_ctime)
            command = [str(tool), f"--module={module}", "--function=main", "--input=2xf32=1 2"]
            ssh = ["ssh", "-F", board.folder / "ssh_config", "-S", scratch / "kept", board.name]
            master = subprocess.Popen([*ssh, "-M", "-N"])
            eventually((scratch / "kept").exists)

            def bare():
                start = time.monotonic()
                subprocess.run([*ssh, shlex.join(command)], check=True, capture_output=True)
                return time.monotonic() - start

            pairs = [(ours(), bare()) for _ in range(CASES)]
            master.terminate()
    mine, plain = (1e3 * statistics.median(each) for each in zip(*pairs, strict=True))
    kind = f"an emulated {cpu}" if cpu else "this machine's own CPU"
    print(f"A warm case, on {kind}: {mine:.0f} ms beside {plain:.0f} ms, {mine / plain:.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("suite", "board"))
    parser.add_argument("paths", nargs="*", type=lambda path: Path(path).resolve())
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.part == "board":
            over_ssh(Path(folder, "arm"), "cortex-a76")
            over_ssh(Path(folder, "own"), None)
            return False
        report, wrong = with_a_build(*given.paths, Path(folder))
        under_qemu(*given.paths, Path(folder), report)
    return bool(wrong)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())

"""What the fleet finds by itself.

PYTHONPATH=tests/helpers python benchmarks/findings.py fuzz BUDGET TARGET OUT [SUITE CONFIG]
PYTHONPATH=tests/helpers python benchmarks/findings.py planted BUDGET [FIRST SECOND INSTEAD]
PYTHONPATH=tests/helpers python benchmarks/findings.py nightly SUITE CONFIG GOOD BAD

fuzz     fuzzes, writes the findings to OUT, and runs each reproducer with stock tools. With the
         suite of ONNX's operators, it also counts the findings that no case of that suite shows.
planted  fuzzes a stand-in build that is wrong only where SECOND takes the result of FIRST.
nightly  runs a suite on one release and then on another, with --investigate.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from planted_builds import build_that_fuses_wrongly
from shares import share_of_the_cpu
from support import Cli, stock_tools

from ireefleet import Fleet, Target


def fuzz(folder, budget, target, out, suite=None, config=None):
    out = Path(out).resolve()
    cli, report = Cli(folder / "home", folder), out / "findings.json"
    options = [f"--budget={budget}", f"--target={target}", "--seed=1", f"--json={report}"]
    seconds, ours = share_of_the_cpu(cli.start("fuzz", *options, f"--out={out}"), _in_python)
    found = json.loads(report.read_text())
    findings = found["findings"]
    faults = [each for each in findings if each["kind"] != "unsupported"]
    repeated = [each for each in findings if _repeats(each["folder"])]
    print(
        f"{seconds:.0f} s of {budget}, {ours:.1%} of the CPU time ours. "
        f"{found['programs']} programs of {len(found['operators'])} operators, "
        f"of which {found['passed']} passed.\n"
        f"{len(faults)} findings beyond plain gaps: {dict(Counter(f['kind'] for f in findings))}\n"
        f"{len(repeated)} of {len(findings)} reproducers fail with stock tools. The median has "
        f"{statistics.median(each['ops_after'] for each in findings)} nodes.",
        *found["notes"],
        sep="\n",
        flush=True,
    )
    if suite:
        given = [Path(suite).resolve(), "--config", Path(config).resolve()]
        shown = _shown_by(_report_of(cli, *given), suite)
        unseen = [each for each in faults if not shown(each)]
        kinds = dict(Counter(each["kind"] for each in unseen))
        print(f"{len(unseen)} of them are shown by no case of the suite: {kinds}")
    return len(repeated) < len(findings)


def _in_python(command):
    """All but IREE's native tools count as ours: the references and IREE's importer too."""
    return [each for each in command.children(recursive=True) if _is_python(each)]


def _is_python(process):
    with suppress(psutil.Error):
        return "python" in Path(process.exe()).name
    return False


def _repeats(folder):
    path = ":".join(map(str, [*stock_tools(), Path(sys.executable).parent, os.environ["PATH"]]))
    done = subprocess.run(
        ["timeout", "5m", "sh", f"{folder}/repro.sh"],
        env=os.environ | {"PATH": path},
        capture_output=True,
    )
    return done.returncode == 1


def _shown_by(report, suite):
    """Make a strict test: any failing case with a finding's cause, or with a culprit, shows it."""
    failed = [each for each in report["results"] if each["cause"]]
    causes, ops = {each["cause"] for each in failed if each["step"] == "compile"}, set()
    for each in failed:
        (source,) = Path(suite).glob(f"**/{each['program'].rpartition('/')[2]}/model.mlir")
        ops.update(re.findall(r'"onnx\.(\w+)"', source.read_text()))
    return lambda finding: finding["cause"] in causes or not ops.isdisjoint(finding["ops"])


def planted(folder, budget, first="Mul", second="Erf", instead="Tanh"):
    with Fleet(home=folder / "home") as fleet:
        fleet.add_toolchain(
            "planted", build_that_fuses_wrongly(folder / "b", first, second, instead)
        )
        began = time.monotonic()
        job = fleet.submit_fuzzing(Target(toolchain="planted"), budget=budget, seed=2)
        while not job.state.is_finished:
            time.sleep(5)
            found = fleet.findings(job.id)
            if hit := next((f for f in found.findings if {*f.ops} == {first, second}), None):
                print(
                    f"After {time.monotonic() - began:.0f} s and {found.programs} programs: {hit}"
                )
                return 0
        print(f"It was not found. {fleet.findings(job.id).tally}")
    return 1


def _report_of(cli, *arguments):
    cli.start("run", *arguments, "--json=report.json").communicate()
    return json.loads((cli.cwd / "report.json").read_text())


def nightly(folder, suite, config, good, bad):
    cli, given = (
        Cli(folder / "home", folder),
        [Path(suite).resolve(), "--config", Path(config).resolve()],
    )
    _report_of(cli, *given, f"--toolchain={good}", "--label=branch=main")
    began = time.monotonic()
    report = _report_of(
        cli, *given, f"--toolchain={bad}", "--baseline=branch=main", "--investigate"
    )
    found = report["investigation"]
    print(f"{found['message']} The job and all of that took {time.monotonic() - began:.0f} s.")
    lacking = 0
    for each in found["follow_ups"]:
        explanation = each["explanation"] or {"culprits": [], "folder": None}
        culprits = [culprit["op"] for culprit in explanation["culprits"]]
        lacking += not (culprits and explanation["folder"] and each["first_bad"])
        print(each["label"], f"and {each['others']} more:", *culprits, end=". ")
        print(each["last_good"], "to", each["first_bad"], *each["notes"], *each["not_done"])
    print(f"{lacking} causes lack a culprit, a reproducer or a release.")
    return bool(lacking)


if __name__ == "__main__":
    parts = {"fuzz": fuzz, "planted": planted, "nightly": nightly}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(parts[sys.argv[1]](Path(scratch), *sys.argv[2:]))

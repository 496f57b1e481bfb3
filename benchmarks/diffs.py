"""Whether a diff can be trusted, and how its time grows.

PYTHONPATH=tests/helpers python benchmarks/diffs.py repeats [THREADS]
PYTHONPATH=tests/helpers python benchmarks/diffs.py retiming [THREADS]
PYTHONPATH=tests/helpers python benchmarks/diffs.py growth
PYTHONPATH=tests/helpers python benchmarks/diffs.py releases SUITE CONFIG OLD NEW
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from support import IREEFLEET, adds, job_of, matmul, only
from verdicts import ROWS, outside_load

from ireefleet import Fleet

GOOD = ("passed", "ran", "compiled")


def timed(fleet, threads, rows=ROWS):
    settings = {"threads": int(threads)} if threads else {}
    return fleet.submit(job_of(matmul(rows), program={"benchmark": settings})).wait()


def comparison(fleet, before, after, **options):
    (case,) = fleet.diff(before, after, **options).times
    return case.comparison


def repeats(folder, threads=None):
    own, disguised, ratios = Counter(), Counter(), {"quiet": [], "noisy": []}
    with Fleet(home=folder) as fleet:
        for number in range(40):
            before = timed(fleet, threads)
            with outside_load() if number % 2 else nullcontext():
                after = timed(fleet, threads)
            own[str(comparison(fleet, before, after).verdict)] += 1
            # Identical modules are never called slower, so that alone would show nothing.
            other = after.replace(results=[only(after).replace(artifact="another")])
            disguised[str((found := comparison(fleet, before, other)).verdict)] += 1
            is_noisy = any(only(each).timing.is_noisy for each in (before, after))
            ratios["noisy" if is_noisy else "quiet"].append(round(found.ratio, 2))
    print(f"Repeats, half under load: {dict(own)}; as if of another module: {dict(disguised)}")
    for kind, each in ratios.items():
        print(
            f"{len(each)} {kind} pairs, of ratios {min(each, default=1)} to {max(each, default=1)}"
        )
    return not any(each[verdict] for each in (own, disguised) for verdict in ("slower", "faster"))


def retiming(folder, threads=None):
    counts = {}
    with Fleet(home=folder) as fleet:
        for title, rows in (("10% more work", ROWS * 110 // 100), ("Itself", ROWS)):
            found, seconds = [], []
            for _ in range(20):
                sides, start = (
                    (timed(fleet, threads), timed(fleet, threads, rows)),
                    time.monotonic(),
                )
                found.append(comparison(fleet, *sides, retime=True))
                seconds.append(time.monotonic() - start)
            counts[title] = Counter(str(each.verdict) for each in found)
            ratios = sorted(each.ratio for each in found)
            print(
                f"{title}: {dict(counts[title])}; "
                f"{sum(each.interleaved for each in found)} timed in turns; "
                f"ratios {ratios[0]:.2f} to {ratios[-1]:.2f}; "
                f"median {statistics.median(seconds):.0f} s, longest {max(seconds):.0f} s",
                flush=True,
            )
    return set(counts["Itself"]) <= {"same", "inconclusive"}


def growth(folder):
    """A real result is repeated, and in the later report every tenth is a real mismatch."""
    cases = [{"inputs": "2xf32=1 2", "expect": f"2xf32=2 {last}"} for last in (3, 4)]
    with Fleet(home=folder) as fleet:
        report = fleet.submit(job_of(adds(1.0), *cases)).wait()
    seconds = {}
    for count in (5_000, 50_000):
        for name, every in (("before", count + 1), ("after", 10)):
            results = [
                report.results[(n + 1) % every == 0].replace(program=f"p{n // 7}", case=f"c{n % 7}")
                for n in range(count)
            ]
            Path(folder, f"{name}.json").write_text(
                report.replace(results=results).model_dump_json()
            )
        with Fleet(home=folder) as fleet:
            taken = []
            for _ in range(5):
                start = time.perf_counter()
                diff = fleet.diff(Path(folder, "before.json"), Path(folder, "after.json"))
                taken.append(time.perf_counter() - start)
        start = time.perf_counter()
        command = [IREEFLEET, "diff", "before.json", "after.json", "--json=diff.json"]
        subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL)
        seconds[count] = (min(taken), time.perf_counter() - start)
        if len(diff.of_kind("broke")) != count // 10:
            return False
    for how, small, large in zip(("In Python", "The command"), *seconds.values(), strict=True):
        print(f"{how}: {large:.2f} s for 50,000, and {small:.2f} s for 5,000: {large / small:.1f}×")
    return True


def releases(folder, suite, config, old, new):
    for name, toolchain in (("old", old), ("new", new)):
        options = [f"--config={config}", f"--toolchain={toolchain}", f"--json={folder}/{name}.json"]
        subprocess.run(
            [IREEFLEET, "run", suite, f"--home={folder}", *options], stdout=subprocess.DEVNULL
        )
    sides = [json.loads(Path(folder, f"{name}.json").read_text()) for name in ("old", "new")]
    command = [IREEFLEET, "diff", *(side["job"] for side in sides), f"--home={folder}", "--json=-"]
    diff = json.loads(subprocess.run(command, capture_output=True).stdout)
    plainer = {"failing-worse": "different", "no-longer-checked": "different"}
    ours = sorted(
        (plainer.get(change["kind"], change["kind"]), change["program"])
        for change in diff["changes"]
        if not any(word in change["kind"] for word in ("compiles", "memory", "loads"))
    )
    theirs = sorted(plain_diff(*sides))
    print(dict(Counter(kind for kind, _ in ours)), diff["differences"], sep="\n")
    print(f"{diff['compared']} compared; only in one of the two: {set(ours) ^ set(theirs) or None}")
    return ours == theirs and not diff["unchecked"]


def plain_diff(*reports):
    """It shares no code with the product, and holds for a suite with one case to a program."""
    before, after = ({each["program"]: each for each in side["results"]} for side in reports)
    for name in before.keys() | after.keys():
        old, new = before.get(name), after.get(name)
        if not old or not new:
            yield "added" if new else "removed", name
            continue
        outputs = [[each["artifact"] for each in side["outputs"]] for side in (old, new)]
        if (old["outcome"] in GOOD) != (new["outcome"] in GOOD):
            yield "fixed" if new["outcome"] in GOOD else "broke", name
        elif any(old[key] != new[key] for key in ("outcome", "step", "cause")) or (
            all(outputs) and outputs[0] != outputs[1]
        ):
            yield "different", name
        was, now = old["compile"] or {}, new["compile"] or {}
        if was.get("size") and now.get("size"):
            if now["size"] >= 1.05 * was["size"] or was["size"] >= 1.05 * now["size"]:
                yield "larger" if now["size"] > was["size"] else "smaller", name
            if was["dispatches"] != now["dispatches"]:
                yield "dispatches", name


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure = {each.__name__: each for each in (repeats, retiming, growth, releases)}[
            sys.argv[1]
        ]
        sys.exit(not measure(scratch, *sys.argv[2:]))

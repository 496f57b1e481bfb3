"""How many wrong answers the rules catch, when faults are planted in real outputs.

python benchmarks/planted_faults.py FOLDER... [--missed]

Each folder is one that `real_outputs.py` wrote. It judges by whichever ireefleet it imports, so
the Python of another checkout gives that one's figures on the same faults.
"""

import argparse
import pickle
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from ireefleet_jobs.tensors.comparison import Metrics, Tolerance
from ireefleet_jobs.tensors.judging import OutputChecker
from ireefleet_jobs.tensors.signatures import Argument

ACCEPTS = ({"cosine": 0.99}, {"cosine": 0.999}, {"psnr": 40})
LARGE_CHANGE = 0.1
TILE = 8


def faults_in(got, stale, random):
    """Each kind of wrong answer that can be made from a right one, by name."""
    wide = got.astype(np.float64)
    for factor in (0.5, 1.1, 2):
        yield "scale", wide * factor
    yield "sign", -wide
    yield "1% in each", wide * (1 + 0.01 * random.choice((-1, 1), got.shape))
    long_axes = [axis for axis, size in enumerate(got.shape) if size > 1]
    if long_axes:
        moved = wide.swapaxes(*long_axes[-2:]) if long_axes[1:] else np.flip(wide)
        yield "layout", moved.reshape(got.shape)
        length = got.shape[long_axes[-1]]
        rows = wide.reshape(-1, length).copy()
        row = random.integers(len(rows))
        rows[row] = random.normal(rows[row].mean(), rows[row].std(), length)
        yield "one row", rows.reshape(got.shape)
        rows = wide.reshape(-1, length).copy()
        top, left = (TILE * random.integers(-(-size // TILE)) for size in rows.shape)
        rows[top : top + min(TILE, -(-len(rows) // 2)), left : left + min(TILE, length // 2)] = 0
        yield "zeroed tile", rows.reshape(got.shape)
    if stale is not None:
        yield "stale", stale


def change_between(wrong, right):
    """The length of the difference, as a share of the right answer's length."""
    wrong, right = (
        np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (wrong, right)
    )
    return np.linalg.norm(wrong - right) / np.linalg.norm(right) if right.any() else np.inf


def fails(got, want, declared, accept=None):
    checker = OutputChecker(Tolerance(accept=accept and Metrics(**accept)))
    checker.check("", ["output"], [got], [want], [Argument.model_validate(declared)])
    return bool(checker.problems)


def outputs_in(folder):
    """The outputs of floats, each with another case's of its type, which a stale one would hold."""
    outputs, of_type = [], defaultdict(list)
    for path in sorted(folder.glob("*.pickle")):
        saved = pickle.loads(path.read_bytes())
        for got, want, declared in saved["outputs"]:
            is_alike = got.dtype == want.dtype and got.shape == want.shape
            if got.dtype.kind == "f" and got.size and is_alike:
                outputs.append((path.stem, saved["outcome"], got, want, declared))
                of_type[got.dtype, got.shape].append(got)
    for name, outcome, got, want, declared in outputs:
        alike = of_type[got.dtype, got.shape]
        place = next(index for index, each in enumerate(alike) if each is got)
        stale = alike[place - 1 if place else min(1, len(alike) - 1)]
        yield name, outcome, got, want, declared, None if stale is got else stale


def measure(folder, lists_missed):
    planted, caught, notes, cases = Counter(), Counter(), [], set()
    for name, outcome, got, want, declared, stale in outputs_in(folder):
        rules = {f"default, {got.dtype}": None} | {f"accept {each}": each for each in ACCEPTS}
        # A rule that fails the real output would catch every fault for the wrong reason.
        holding = {
            rule: each for rule, each in rules.items() if not fails(got, want, declared, each)
        }
        notes += [f"{name} ({outcome}) fails {rule}" for rule in rules if rule not in holding]
        cases |= {name} if holding else set()
        random = np.random.default_rng(zlib.crc32(name.encode()))
        for kind, wrong in faults_in(got, stale, random):
            wrong = np.asarray(wrong, got.dtype)
            if np.array_equal(wrong, got, equal_nan=True):
                continue
            change = change_between(wrong, got)
            for rule, accept in holding.items():
                if accept and change < LARGE_CHANGE * 0.999:
                    continue
                is_caught = fails(wrong, want, declared, accept)
                planted[rule] += 1
                caught[rule] += is_caught
                if not is_caught:
                    notes.append(f"{name}: {rule} misses {kind}, a change of {change:.2g}")
    print(f"{folder.name}: {len(cases)} cases")
    for rule in sorted(planted):
        share = caught[rule] / planted[rule]
        print(f"  {rule}: {caught[rule]} of {planted[rule]} caught ({share:.1%})")
    if lists_missed:
        print(*(f"    {each}" for each in notes), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--missed", action="store_true", help="List each miss and false alarm.")
    options = parser.parse_args()
    with np.errstate(all="ignore"):
        for each in options.folders:
            measure(each, options.missed)

"""What each measure for a quick start buys: one small new file, with that one measure undone.

PYTHONPATH=tests/helpers python benchmarks/startup.py [ROUNDS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import adds

UNDONE = {
    "Nothing": "",
    "Forking": (
        "from ireefleet.base.startup import ModuleProcess as P; start = P.__init__; "
        "P.__init__ = lambda self, command, may_fork: start(self, command, may_fork=False)"
    ),
    "The early agent": "cli.Invocation.start_agent = lambda self: None",
    "Tuning the interpreter": "cli.tune_interpreter = lambda: None",
}


def seconds_of_a_run(patch, source, home):
    program = f"import ireefleet.cli as cli\n{patch}\ncli.main()"
    command = [sys.executable, "-c", program, "run", source, "--input=2xf32=1 2", "--home", home]
    start = time.monotonic()
    subprocess.run(command, check=True, capture_output=True)
    return time.monotonic() - start


def main(rounds=20):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    times = {name: [] for name in UNDONE}
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "model.mlir")
        for round in range(int(rounds) + 1):
            for number, (name, patch) in enumerate(UNDONE.items()):
                source.write_text(adds(f"{round}.{number}"))
                times[name].append(seconds_of_a_run(patch, source, Path(folder, "home")))
    for name, own in times.items():  # The first round also makes the store.
        ratios = [a / b for a, b in zip(own[1:], times["Nothing"][1:], strict=True)]
        low, ratio, high = statistics.quantiles(ratios)
        median = statistics.median(own[1:])
        print(f"{name} undone: {median:.2f} s, {ratio:.2f}× (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])

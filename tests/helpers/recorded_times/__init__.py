"""A stand-in for the stopwatch, so that a verdict on speed does not depend on the machine's load.

A fleet that starts with `ENVIRONMENT` compiles, loads and samples each module as ever. But its
node then reports a recorded sample in place of each one that it took, scaled by the size of the
case's inputs. How well real times are judged is for `benchmarks/verdicts.py` to show.
"""

from pathlib import Path

ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parent / "site")}
"""For a fleet on the local executor."""

"""One module for each step, named as the module that defines its request.

Each has a function `run`, which takes the request and an `Attempt` and gives the answer.
"""

from importlib import import_module

from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.requests import Request
from ireefleet_workers.attempts.attempt import Attempt


def load_usual_steps() -> None:
    """In a spare moment, so that the first tasks need not."""
    for name in ("importing", "compile", "verify"):
        import_module(f"{__name__}.{name}")
    import_module("numpy")


def run_step(request: Request, attempt: Attempt) -> Answer:
    name = type(request).__module__.rpartition(".")[2]
    answer: Answer = import_module(f"{__name__}.{name}").run(request, attempt)
    return answer

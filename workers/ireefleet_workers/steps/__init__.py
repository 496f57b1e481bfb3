"""One module for each step, named as the module that defines its request.

Each has a function `run`, which takes the request and an `Attempt` and gives the answer.
"""

from collections.abc import Callable
from functools import cache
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
    return _function_for(type(request).__module__)(request, attempt)


@cache
def _function_for(module_of_request: str) -> Callable[[Request, Attempt], Answer]:
    name = module_of_request.rpartition(".")[2]
    run: Callable[[Request, Attempt], Answer] = import_module(f"{__name__}.{name}").run
    return run

"""The registry of steps, which finds each one's request among the modules of `steps`."""

import pkgutil
from functools import cache
from importlib import import_module

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.protocol import steps
from ireefleet_jobs.protocol.requests import Request


def request_type(step: Step) -> type[Request]:
    return _request_types()[step]


@cache
def _request_types() -> dict[Step, type[Request]]:
    found = {}
    for each in pkgutil.iter_modules(steps.__path__):
        module = import_module(f"{steps.__name__}.{each.name}")
        for member in vars(module).values():
            is_own_class = isinstance(member, type) and member.__module__ == module.__name__
            if is_own_class and issubclass(member, Request):
                found[member.step] = member
    return found

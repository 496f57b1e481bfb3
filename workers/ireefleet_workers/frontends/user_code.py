"""Run a user's Python file, and put what goes wrong in it in their terms."""

import importlib
import inspect
import operator
import runpy
import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ireefleet_jobs.base.errors import suggest
from ireefleet_workers.frontends import Source
from ireefleet_workers.runner.wire import RefusedError


def needs_arguments(value: Any) -> bool:
    try:
        inspect.signature(value).bind()
    except TypeError:
        return True
    return False


def named_value(source: Source) -> Any:
    """The `Name` of `file.py:Name`. Call it within `user_code`."""
    name, symbol = source.model.name, source.model.symbol
    defined = runpy.run_path(str(source.path), run_name=source.stem)
    try:
        return operator.attrgetter(symbol)(types.SimpleNamespace(**defined))
    except AttributeError:
        public = [key for key, value in defined.items() if callable(value) and key[0] != "_"]
        raise RefusedError(f"{name} does not define {symbol}. {suggest(symbol, public)}") from None


@contextmanager
def user_code(source: Source, advice: str = "Correct that code.") -> Iterator[None]:
    """Let the file import its neighbours. This process serves no other task."""
    folder = str(source.folder)
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    # Python trusts bytecode by its source's size and second, so ours could hide a quick edit.
    sys.dont_write_bytecode = True
    try:
        yield
    except RefusedError:
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        frames = [f for f in traceback.extract_tb(error.__traceback__) if folder in f.filename]
        place = (
            f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else source.model.name
        )
        missing = isinstance(error, ModuleNotFoundError | FileNotFoundError)
        advice = "List it under `files` (--files), or install it." if missing else advice
        if _comes_from_a_refusal(error):
            advice = (
                "A server's nodes confine the code that they run. List the file under `files`, or "
                "ask the operator for --allow read:PATH or --allow network."
            )
        said = str(error).rstrip(".")
        raise RefusedError(
            f"{place}: {type(error).__name__}: {said}. {advice}",
            cause=f"{type(error).__name__}: {said}",
        ) from None


def _comes_from_a_refusal(error: BaseException | None) -> bool:
    """Libraries that download wrap the system's error in one of their own."""
    return error is not None and (
        isinstance(error, PermissionError) or _comes_from_a_refusal(error.__context__)
    )

"""Build the model of a Keras file or of `file.py:Name`, and save it."""

import importlib
import operator
import runpy
import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from ireefleet_jobs.base.errors import suggest
from ireefleet_workers.frontends import Source
from ireefleet_workers.runner.wire import RefusedError


def save_copy(source: Source, destination: Path) -> None:
    with _user_code(source):
        model = _build(source) if source.model.symbol else _load_keras(source)
        if isinstance(model, keras.Model):
            model.export(str(destination), verbose=False)
        else:
            tf.saved_model.save(model, str(destination))


def _load_keras(source: Source) -> Any:
    try:
        return keras.saving.load_model(source.path, compile=False)
    except Exception as error:
        raise RefusedError(
            f"Keras cannot load {source.model.name}. If it has layers of its own, load it in a "
            f"Python file and name that as file.py:function.\n{error}"
        ) from None


def _build(source: Source) -> Any:
    """`Name` is a module, or a class or function that gives one when called with nothing."""
    name, symbol = source.model.name, source.model.symbol
    defined = runpy.run_path(str(source.path), run_name=source.stem)
    try:
        value = operator.attrgetter(symbol)(types.SimpleNamespace(**defined))
    except AttributeError:
        public = [key for key, value in defined.items() if callable(value) and key[0] != "_"]
        raise RefusedError(f"{name} does not define {symbol}. {suggest(symbol, public)}") from None
    if callable(value) and not isinstance(value, tf.Module | keras.Model):
        value = value()
    if not isinstance(value, tf.Module | keras.Model):
        raise RefusedError(
            f"{name}:{symbol} gives a {type(value).__name__}. Name a tf.Module or a Keras model."
        )
    return value


@contextmanager
def _user_code(source: Source) -> Iterator[None]:
    """Let the file import its neighbours. This process serves no other task."""
    folder = str(source.folder)
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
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
        advice = "List it under `files`, or install it." if missing else "Correct that code."
        if _comes_from_a_refusal(error):
            advice = "A server's nodes confine the code that they run: see docs/trust.md."
        raise RefusedError(f"{place}: {type(error).__name__}: {error}. {advice}") from None


def _comes_from_a_refusal(error: BaseException | None) -> bool:
    """Libraries that download wrap the system's error in one of their own."""
    return error is not None and (
        isinstance(error, PermissionError) or _comes_from_a_refusal(error.__context__)
    )

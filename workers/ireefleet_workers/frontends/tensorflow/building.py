"""Build the model of a Keras file or of `file.py:Name`, and save it."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from ireefleet_workers.frontends import Source
from ireefleet_workers.frontends.user_code import named_value, user_code
from ireefleet_workers.runner.wire import RefusedError


def save_copy(source: Source, destination: Path) -> None:
    with user_code(source):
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
            f"Keras cannot load {source.model.name}. If it has layers of its own, or only weights, "
            f"build it in a Python file and name that as file.py:function.\n{error}"
        ) from None


def _build(source: Source) -> Any:
    """`Name` is a module, or a class or function that gives one when called with nothing."""
    name, symbol, value = source.model.name, source.model.symbol, named_value(source)
    if callable(value) and not isinstance(value, tf.Module | keras.Model):
        value = value()
    if not isinstance(value, tf.Module | keras.Model):
        raise RefusedError(
            f"{name}:{symbol} gives a {type(value).__name__}. Name a tf.Module or a Keras model."
        )
    return value

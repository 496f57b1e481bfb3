"""Save a model that lives in the caller's process, so that it can travel as a file."""

import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ireefleet_jobs.resolve.job import InputTypes
from ireefleet_jobs.spec.job_spec import Dynamic
from ireefleet_workers.runner.wire import RefusedError


def save_live_model(
    model: Any, folder: Path, calls: Callable[[], Sequence[InputTypes]], dynamic: Dynamic
) -> Path:
    """`calls` gives the types that its cases pass, for a model that must be traced."""
    name = str(getattr(model, "__name__", type(model).__name__)).strip("<>")
    try:
        return _save(model, folder / name, calls, dynamic)
    except (RefusedError, _NotAModelError) as error:
        raise ValueError(str(error)) from None
    except Exception as error:  # Tracing runs the caller's own code.
        said = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} cannot be exported: {type(error).__name__}: {said}") from error


class _NotAModelError(Exception):
    pass


def _save(
    model: Any, stem: Path, calls: Callable[[], Sequence[InputTypes]], dynamic: Dynamic
) -> Path:
    """Whoever holds a live model has imported its framework already."""
    loaded = sys.modules.get
    if (keras := loaded("keras")) and isinstance(model, keras.Model):
        path = stem.with_name(model.name)
        model.export(str(path), verbose=False)
    elif (tf := loaded("tensorflow")) and isinstance(model, tf.Module):
        path = stem
        tf.saved_model.save(model, str(path))
    elif (onnx := loaded("onnx")) and isinstance(model, onnx.ModelProto):
        path = stem.with_name("model.onnx")
        _save_onnx(onnx, model, path)
    elif (torch := loaded("torch")) and isinstance(model, torch.export.ExportedProgram):
        from ireefleet_workers.frontends.torch.exporting import save_program

        path = stem.with_name("model.pt2")
        save_program(model, path)
    elif torch and _is_pytorch(model, torch):
        from ireefleet_workers.frontends.torch.exporting import save_module

        path = stem.with_suffix(".pt2")
        save_module(model, calls(), dynamic, path, can_trace_again=False)
    elif (jax := loaded("jax")) and (callable(model) or isinstance(model, jax.export.Exported)):
        from ireefleet_workers.frontends.jax import save_function

        path = stem.with_suffix(".jaxexport")
        save_function(model, calls(), dynamic, path)
    else:
        raise _NotAModelError(
            "a source is a path, MLIR text, a tf.Module, a Keras model, a torch.nn.Module, an "
            f"ExportedProgram, an onnx.ModelProto or a JAX function, not {model!r:.60}."
        )
    return path


def _is_pytorch(model: Any, torch: Any) -> bool:
    """A plain function is PyTorch's if JAX is not even loaded, or if it names torch itself."""
    if isinstance(model, torch.nn.Module) or (
        isinstance(model, type) and issubclass(model, torch.nn.Module)
    ):
        return True
    if not inspect.isfunction(model):
        return False
    seen = inspect.getclosurevars(model)
    used = (getattr(each, "__name__", "") for each in {**seen.globals, **seen.nonlocals}.values())
    return "jax" not in sys.modules or any(str(name).split(".")[0] == "torch" for name in used)


def _save_onnx(onnx: Any, model: Any, path: Path) -> None:
    """A file holds 2 GiB. Moving the weights out of it changes the model, so that takes a copy."""
    if sum(len(each.raw_data) for each in model.graph.initializer) < 1 << 30:
        onnx.save(model, path)
    else:
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        onnx.save(copy, path, save_as_external_data=True, location="model.data")

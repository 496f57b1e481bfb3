"""Load a model's folder with transformers. None of the folder's own code ever runs."""

import inspect
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils import _pytree as pytree

from ireefleet_jobs.base.errors import suggest
from ireefleet_jobs.spec.frontends import HUB_CONFIG
from ireefleet_workers.runner.wire import RefusedError


class TensorsOnly(torch.nn.Module):  # type: ignore[misc]
    """Takes and gives a dictionary of tensors, and keeps no cache of earlier tokens."""

    def __init__(self, model: Any, warnings: Sequence[str]) -> None:
        super().__init__()
        self.model, self.warnings = model, warnings
        self._parameter_names = list(inspect.signature(model.forward).parameters)

    def require_parameters(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._parameter_names:
                advice = suggest(name, self._parameter_names)
                raise RefusedError(f"{type(self.model).__name__} has no input '{name}'. {advice}")

    def forward(self, inputs: dict[str, Any]) -> dict[str, Any]:
        options = {"use_cache": False} if "use_cache" in self._parameter_names else {}
        results = self.model(**inputs, **options, return_dict=True)
        return {
            name: value
            for name, value in results.items()
            if all(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(value))
        }


def load_model(folder: Path) -> TensorsOnly:
    kind = _class_of(folder)
    try:
        torch.manual_seed(0)  # The import and the reference must fill in the same missing weights.
        model, loading = kind.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",
            local_files_only=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except MemoryError:
        raise
    except Exception as error:
        raise RefusedError(
            f"transformers {transformers.__version__} cannot load {folder.name}, so IREE never saw "
            f"it.\n{type(error).__name__}: {str(error).strip()}"
        ) from None
    for config in (each.config for each in model.modules() if hasattr(each, "config")):
        if getattr(config, "use_cache", False):
            config.use_cache = False
    missing = sorted(loading["missing_keys"])
    warnings = [
        f"The files lack {len(missing)} weights, such as {n}, which are random."
        for n in missing[:1]
    ]
    return TensorsOnly(model.eval(), warnings)


def _class_of(folder: Path) -> Any:
    """The class that it was saved from, with its head, if transformers has that."""
    try:
        config = json.loads((folder / HUB_CONFIG).read_bytes())
    except ValueError as error:
        raise RefusedError(f"{HUB_CONFIG} is not JSON: {error}. Download it again.") from None
    for name in config.get("architectures") or ():
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    if config.get("auto_map") and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise RefusedError(
            f"{folder.name} needs code from its own repository, which is never run. If you trust "
            "it, build the model in a Python file and give that as file.py:Name."
        )
    return transformers.AutoModel

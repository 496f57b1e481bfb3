"""Load a Hugging Face model as the class that it was saved from, with all of its weights."""

import inspect
import json
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from torch.utils import _pytree as pytree

from ireefleet_jobs.base.errors import suggest
from ireefleet_jobs.base.text import counted, shorten
from ireefleet_jobs.spec.frontends import HUB_CONFIG
from ireefleet_jobs.spec.samples import ModelTask
from ireefleet_jobs.tensors.types import DTYPES
from ireefleet_workers.frontends.hf.tasks import auto_class_for, task_of
from ireefleet_workers.runner.wire import BrokenInstallationError, RefusedError

T = TypeVar("T")


class _Loaded(NamedTuple):
    model: Any
    missing: Sequence[str]
    """The weights that its class has and its files lack."""
    unused: Sequence[str]
    """The weights that its files have and its class lacks."""


class TensorsOnly(torch.nn.Module):  # type: ignore[misc]
    """Takes and gives a dictionary of tensors, and keeps no cache of earlier tokens.

    Its floats enter and leave as f32, whatever the model computes in.
    """

    def __init__(self, loaded: _Loaded, dtype: Any) -> None:
        super().__init__()
        self.dtype = dtype
        self.model = loaded.model
        self.missing = loaded.missing
        self._unused = loaded.unused
        self._parameter_names = list(inspect.signature(self.model.forward).parameters)

    @property
    def warnings(self) -> list[str]:
        if not self._unused:
            return []
        return [
            f"{type(self.model).__name__}, the class that its config names, leaves "
            f"{_listed(self._unused)} of its files unused, so those are not checked."
        ]

    @property
    def most_tokens(self) -> int | None:
        """Give the number of positions that it has learnt. A module would read past their table."""
        stated = getattr(self.model.config.get_text_config(), "max_position_embeddings", 0)
        tables = (each for each in self.model.modules() if isinstance(each, torch.nn.Embedding))
        for table in tables:
            if stated and 0 <= table.num_embeddings - stated <= 2:  # Some begin with unused rows.
                return int(stated - (0 if table.padding_idx is None else table.padding_idx + 1))
        return None

    def takes(self, name: str) -> bool:
        return name in self._parameter_names

    def require_parameters(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._parameter_names:
                advice = suggest(name, self._parameter_names)
                raise RefusedError(f"{type(self.model).__name__} has no input '{name}'. {advice}")

    def in_its_order(self, inputs: dict[str, T]) -> dict[str, T]:
        """Order inputs as the model's own parameters, which is how people will call its module."""
        self.require_parameters(inputs)
        return {name: inputs[name] for name in self._parameter_names if name in inputs}

    def forward(self, inputs: dict[str, Any]) -> dict[str, Any]:
        options = {"use_cache": False} if "use_cache" in self._parameter_names else {}
        if self.dtype != torch.float32:
            inputs = with_floats_as(self.dtype, inputs)
        results = self.model(**inputs, **options, return_dict=True)
        tensors = {
            name: value
            for name, value in results.items()
            if all(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(value))
        }
        return tensors if self.dtype == torch.float32 else with_floats_as(torch.float32, tensors)


def with_floats_as(dtype: Any, tensors: T) -> T:
    converted: T = pytree.tree_map(lambda t: t.to(dtype) if t.is_floating_point() else t, tensors)
    return converted


def load_model(
    folder: Path, task: ModelTask | None, dtype: str = "f32", attention: str | None = "eager"
) -> TensorsOnly:
    """Load it as the class that its weights were saved from, or else as that of a stated task.

    With an `attention` of None, transformers chooses its fastest, which may not export.
    """
    torch_dtype = getattr(torch, DTYPES[dtype].numpy_name)
    load_as = partial(_load_as, folder=folder, dtype=torch_dtype, attention=attention)
    named = class_of(folder)
    if task and task is not task_of(named):
        named = auto_class_for(task)
    loaded = load_as(named or transformers.AutoModel)
    if not named and loaded.unused:
        raise RefusedError(
            f"{HUB_CONFIG} names no class that transformers has, and {type(loaded.model).__name__} "
            f"leaves {_listed(loaded.unused)} unused, so a part of the model would go unchecked. "
            f"In a copy of the folder, name its class under `architectures` in {HUB_CONFIG}.",
            cause="it has unused weights",
        )
    if (
        named
        and not task
        and loaded.missing
        and type(loaded.model.config) in transformers.MODEL_MAPPING
    ):
        # Models for embeddings often keep the name of a class whose head they have dropped.
        headless = load_as(transformers.AutoModel)
        if not headless.missing and not headless.unused:
            loaded = headless
    for config in (each.config for each in loaded.model.modules() if hasattr(each, "config")):
        if getattr(config, "use_cache", False):
            config.use_cache = False
    return TensorsOnly(loaded, torch_dtype)


def require_stored_weights(module: TensorsOnly, program: Any) -> None:
    """Refuse an exported model whose outputs depend on weights that its files lack."""
    signature = program.graph_signature
    names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    needed = set(program.graph.find_nodes(op="output"))
    for node in reversed(program.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    used = {names[node.name].removeprefix("model.") for node in needed if node.name in names}
    if lacking := sorted(used.intersection(module.missing)):
        raise RefusedError(
            f"The files lack {_listed(lacking)}, which {type(module.model).__name__} needs for its "
            "outputs, so those would be random. Save the whole model, or name its true class "
            f"under `architectures` in {HUB_CONFIG}.",
            cause="it lacks weights",
        )


def _load_as(kind: Any, folder: Path, dtype: Any, attention: str | None) -> _Loaded:
    try:
        torch.manual_seed(0)  # The import and the reference must fill in the same missing weights.
        model, report = kind.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation=attention,
            local_files_only=True,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
        )
    except MemoryError:
        raise
    except ImportError as error:
        raise lacking_package(error) from None
    except Exception as error:
        raise RefusedError(
            f"transformers {transformers.__version__} cannot load {folder.name}, so IREE never saw "
            f"it.\n{type(error).__name__}: {str(error).strip()}",
            cause=f"{type(error).__name__}: {error}",
        ) from None
    return _Loaded(model.eval(), sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))


def lacking_package(error: ImportError) -> BrokenInstallationError:
    """Word that a model needs a package which the node lacks, such as timm."""
    said = " ".join(str(error).split()).partition(". ")[0]
    is_in_our_extra = "timm" in said.lower() or "torchvision" in said.lower()
    how = ": pip install 'ireefleet[timm]'" if is_in_our_extra else ""
    return BrokenInstallationError(f"{said}. Install it on the node{how}")


def class_of(folder: Path) -> Any:
    """The class that it was saved from, with its head. None if transformers lacks that."""
    try:
        config = json.loads((folder / HUB_CONFIG).read_bytes())
    except ValueError as error:
        raise RefusedError(f"{HUB_CONFIG} is not JSON: {error}. Download it again.") from None
    for name in config.get("architectures") or ():
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    if "pretrained_cfg" in config and config.get("num_classes"):  # As timm writes it.
        return transformers.AutoModelForImageClassification
    if config.get("auto_map") and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise RefusedError(
            f"{folder.name} needs code from its own repository, which is never run. If you trust "
            "it, build the model in a Python file and give that as file.py:Name.",
            cause="it needs its own code",
        )
    return None


def _listed(weights: Sequence[str]) -> str:
    return f"{counted(len(weights), 'weight')} ({shorten(', '.join(weights), 160)})"

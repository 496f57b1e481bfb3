"""A Hugging Face model, exported through PyTorch. None of its folder's own code ever runs."""

import inspect
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch.utils import _pytree as pytree

from ireefleet_jobs.base.errors import suggest
from ireefleet_jobs.base.text import counted, shorten
from ireefleet_jobs.resolve.job import InputTypes
from ireefleet_jobs.spec.frontends import HUB_CONFIG
from ireefleet_jobs.tensors.literals import show_values
from ireefleet_jobs.tensors.signatures import Function
from ireefleet_jobs.tensors.sources import LiteralTensor, Tensor, drawn
from ireefleet_jobs.tensors.types import DTYPES, TensorType
from ireefleet_workers.frontends import Conversion, Converted, Reference, Source
from ireefleet_workers.frontends.torch import Torch, TorchReference
from ireefleet_workers.frontends.torch.exporting import export
from ireefleet_workers.runner.wire import BrokenInstallationError, RefusedError

_TOKENS, _PADDING = 16, 3
_USUAL_SIDE = 224
_PREPROCESSOR = "preprocessor_config.json"


class _Loaded(NamedTuple):
    model: Any
    missing: Sequence[str]
    """The weights that its class has and its files lack."""
    unused: Sequence[str]
    """The weights that its files have and its class lacks."""


class TensorsOnly(torch.nn.Module):  # type: ignore[misc]
    """Takes and gives a dictionary of tensors, and keeps no cache of earlier tokens."""

    def __init__(self, loaded: _Loaded) -> None:
        super().__init__()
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
    """Load it as the class that its weights were saved from."""
    named = _class_of(folder)
    loaded = _load_as(named or transformers.AutoModel, folder)
    if not named and loaded.unused:
        raise RefusedError(
            f"{HUB_CONFIG} names no class that transformers has, and {type(loaded.model).__name__} "
            f"leaves {_listed(loaded.unused)} unused, so a part of the model would go unchecked. "
            f"In a copy of the folder, name its class under `architectures` in {HUB_CONFIG}.",
            cause="it has unused weights",
        )
    if named and loaded.missing and type(loaded.model.config) in transformers.MODEL_MAPPING:
        # Models for embeddings often keep the name of a class whose head they have dropped.
        headless = _load_as(transformers.AutoModel, folder)
        if not headless.missing and not headless.unused:
            loaded = headless
    for config in (each.config for each in loaded.model.modules() if hasattr(each, "config")):
        if getattr(config, "use_cache", False):
            config.use_cache = False
    return TensorsOnly(loaded)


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


def _load_as(kind: Any, folder: Path) -> _Loaded:
    try:
        torch.manual_seed(0)  # The import and the reference must fill in the same missing weights.
        model, report = kind.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",
            local_files_only=True,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
        )
    except MemoryError:
        raise
    except ImportError as error:  # The model needs a package, such as timm.
        said = " ".join(str(error).split()).partition(". ")[0]
        raise BrokenInstallationError(f"{said}. Install it on the node") from None
    except Exception as error:
        raise RefusedError(
            f"transformers {transformers.__version__} cannot load {folder.name}, so IREE never saw "
            f"it.\n{type(error).__name__}: {str(error).strip()}",
            cause=f"{type(error).__name__}: {error}",
        ) from None
    return _Loaded(model.eval(), sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))


def _class_of(folder: Path) -> Any:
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


def example_inputs(model: Any, folder: Path) -> dict[str, Tensor]:
    config, takes = model.config, inspect.signature(model.forward).parameters
    main, inputs = model.main_input_name, dict[str, Tensor]()
    has_two_towers = hasattr(config, "text_config") and hasattr(config, "vision_config")
    if "input_ids" in takes and (main == "input_ids" or has_two_towers):
        inputs |= _text(getattr(config, "text_config", config), "attention_mask" in takes)
    if "pixel_values" in takes and (main == "pixel_values" or has_two_towers):
        inputs["pixel_values"] = _image(config, folder)
    if main in ("input_features", "input_values"):
        inputs[main] = _sound(main, folder)
    if not inputs:
        raise RefusedError(
            f"We cannot make up {main} for {type(model).__name__}. Give `inputs` by their names.",
            cause="it needs inputs",
        )
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        decoder = config.get_text_config(decoder=True)
        start = getattr(decoder, "decoder_start_token_id", None)
        # As many as the encoder's, which a classifier's head relies on.
        inputs["decoder_input_ids"] = _literal(_tokens(decoder, _TOKENS, start))
    return inputs


def _text(config: Any, has_mask: bool) -> dict[str, Tensor]:
    """Make up one sentence, followed by padding that the mask hides."""
    length = min(_TOKENS, getattr(config, "max_position_embeddings", None) or _TOKENS)
    length = length if length > _PADDING + 1 else _TOKENS  # Some say -1 for no limit.
    ids = _tokens(config, length, getattr(config, "bos_token_id", None))
    end = length - _PADDING * has_mask
    for place, name in ((slice(end - 1, end), "eos_token_id"), (slice(end, None), "pad_token_id")):
        if _is_token(special := getattr(config, name, None), config):
            ids[0, place] = special
    mask = (np.arange(length)[None] < end).astype(np.int64)
    return {"input_ids": _literal(ids)} | ({"attention_mask": _literal(mask)} if has_mask else {})


def _tokens(config: Any, length: int, first: Any) -> Any:
    """Draw tokens from the middle of the vocabulary, since special ones lie at its ends."""
    size = config.vocab_size
    ids = np.random.RandomState(length).randint(size // 8, size // 2 + 1, (1, length), np.int64)
    if _is_token(first, config):
        ids[0, 0] = first
    return ids


def _is_token(value: object, config: Any) -> bool:
    return isinstance(value, int) and 0 <= value < config.vocab_size


def _image(config: Any, folder: Path) -> Tensor:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    path = folder / _PREPROCESSOR
    stated = json.loads(path.read_bytes()) if path.exists() else {}
    crop = stated.get("crop_size") if stated.get("do_center_crop", True) else None
    of_timm = getattr(config, "pretrained_cfg", {}).get("input_size")  # Channels come first.
    size = of_timm or crop or getattr(vision, "image_size", None) or stated.get("size")
    size = size or _USUAL_SIDE
    if isinstance(size, dict):
        shortest = size.get("shortest_edge") or _USUAL_SIDE
        size = size.get("height") or shortest, size.get("width") or shortest
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
    channels = of_timm[0] if of_timm else getattr(vision, "num_channels", 3)
    shape = (1, *frames, channels, height, width)
    return drawn(TensorType(shape, DTYPES["f32"]), seed=0)


def _sound(name: str, folder: Path) -> Tensor:
    """Make up a second of sound, in the shape that the model's own extractor gives."""
    if not (folder / _PREPROCESSOR).exists():
        raise RefusedError(
            f"Without {_PREPROCESSOR} we cannot make up {name}. Give `inputs`.",
            cause="it needs inputs",
        )
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
    second = np.random.RandomState(0).uniform(-1, 1, extractor.sampling_rate).astype(np.float32)
    made = extractor(second, sampling_rate=extractor.sampling_rate, return_tensors="np")[name]
    return drawn(TensorType(made.shape, DTYPES["f32"]), seed=0)


def _literal(array: Any) -> Tensor:
    return LiteralTensor(type=TensorType.of(array), values=show_values(array))


class HuggingFace(Torch):
    """A source that is a file is a part that `explain` has cut from a model, and plain PyTorch."""

    archive_from = 4 << 20

    def __init__(self) -> None:
        self._latest: tuple[Path, TensorsOnly, Any] | None = None

    def preload(self) -> None:
        super().preload()
        import huggingface_hub.constants
        import transformers.modeling_utils

        # A config can name other repositories, such as for kernels. None is ever fetched.
        huggingface_hub.constants.HF_HUB_OFFLINE = True
        transformers.logging.disable_progress_bar()

    def program(self, source: Source) -> Any:
        return super().program(source) if source.path.is_file() else self._exported(source)[1]

    def signatures(self, source: Source) -> list[Function]:
        (function,) = super().signatures(source)
        if source.path.is_file():
            return [function]
        outputs = (
            each.replace(is_deep=bool(each.type and not each.type.dtype.is_exact))
            for each in function.outputs
        )
        function = function.replace(outputs=tuple(outputs))
        if source.model.input_types:
            return [function]
        examples = example_inputs(self._exported(source)[0].model, source.path)
        inputs = tuple(each.replace(example=examples[each.name]) for each in function.inputs)
        return [function.replace(inputs=inputs)]

    def convert(self, conversion: Conversion) -> Converted:
        if conversion.source.path.is_file():
            return super().convert(conversion)
        module, _ = self._exported(conversion.source)
        try:
            made = super().convert(conversion)
        finally:
            self._latest = None
        steps = [f"{type(module.model).__name__} in f32, without a cache", *made.steps]
        return replace(made, steps=steps, warnings=[*module.warnings, *made.warnings])

    def load(self, source: Source) -> Reference:
        if source.path.is_file():
            return super().load(source)
        module = load_model(source.path)

        def call(function: Function, tensors: Sequence[Any]) -> Any:
            return module({a.name: t for a, t in zip(function.inputs, tensors, strict=True)})

        return TorchReference(call)

    def _exported(self, source: Source) -> tuple[TensorsOnly, Any]:
        """Export the model, once for all the stages of an import."""
        if self._latest is None or self._latest[0] != source.path:
            module = load_model(source.path)
            calls = [_by_name(each, module, source) for each in source.model.input_types]
            calls = calls or [_types_of(example_inputs(module.model, source.path))]
            try:
                program = export(module, calls, as_one_dict=True)
            except RefusedError:
                raise
            except Exception as error:
                whose = "the case's inputs" if source.model.input_types else "inputs that we made"
                raise RefusedError(
                    f"PyTorch cannot export {type(module.model).__name__} with {whose}, so IREE "
                    f"never saw it.\n{type(error).__name__}: {error}",
                    cause=f"PyTorch cannot export it: {type(error).__name__}",
                ) from None
            require_stored_weights(module, program)
            self._latest = source.path, module, program
        return self._latest[1:]


def _types_of(tensors: dict[str, Tensor]) -> InputTypes:
    return {name: each.type for name, each in tensors.items()}


def _by_name(types: InputTypes, module: TensorsOnly, source: Source) -> InputTypes:
    """Inputs in a list stand for those that we would make, in their order."""
    if isinstance(types, dict):
        module.require_parameters(types)
        return types
    names = list(example_inputs(module.model, source.path))
    if len(types) > len(names):
        raise RefusedError(f"In a list, the inputs are {', '.join(names)}. Give others by name.")
    return dict(zip(names, types, strict=False))


FRONTEND = HuggingFace()

"""Inputs that a Hugging Face model accepts, from what its signature and its configs say."""

import inspect
import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from ireefleet_jobs.tensors.literals import show_values
from ireefleet_jobs.tensors.sources import LiteralTensor, Tensor, drawn
from ireefleet_jobs.tensors.types import DTYPES, TensorType
from ireefleet_workers.runner.wire import RefusedError

_TOKENS, _PADDING = 16, 3
_USUAL_SIDE = 224
_PREPROCESSOR = "preprocessor_config.json"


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
            f"We cannot make up {main} for {type(model).__name__}. Give `inputs` by their names."
        )
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        decoder = config.get_text_config(decoder=True)
        start = getattr(decoder, "decoder_start_token_id", None)
        # As many as the encoder's, which a classifier's head relies on.
        inputs["decoder_input_ids"] = _literal(_tokens(decoder, _TOKENS, start))
    return inputs


def _text(config: Any, has_mask: bool) -> dict[str, Tensor]:
    """One sentence, and then padding that the mask hides."""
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
    """From the middle of the vocabulary, since special tokens lie at its ends."""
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
    """In the shape that its own extractor gives to a second of sound."""
    if not (folder / _PREPROCESSOR).exists():
        raise RefusedError(f"Without {_PREPROCESSOR} we cannot make up {name}. Give `inputs`.")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
    second = np.random.RandomState(0).uniform(-1, 1, extractor.sampling_rate).astype(np.float32)
    made = extractor(second, sampling_rate=extractor.sampling_rate, return_tensors="np")[name]
    return drawn(TensorType(made.shape, DTYPES["f32"]), seed=0)


def _literal(array: Any) -> Tensor:
    return LiteralTensor(type=TensorType.of(array), values=show_values(array))

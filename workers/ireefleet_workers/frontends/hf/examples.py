"""The inputs that we make up for a Hugging Face model, from its signature and its configs."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ireefleet_jobs.spec.frontends import PROCESSOR_CONFIGS
from ireefleet_jobs.tensors.literals import parse_values, show_values
from ireefleet_jobs.tensors.sources import LiteralTensor, Tensor, drawn
from ireefleet_jobs.tensors.types import DTYPES, TensorType
from ireefleet_workers.runner.wire import RefusedError

_TOKENS, _PADDING = 16, 3
_USUAL_SIDE = 224


def example_inputs(model: Any, folder: Path, *, is_dynamic: bool = False) -> dict[str, Tensor]:
    """Make up a model's inputs. A dynamic module also takes all that its tokenizer gives."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    main, inputs = model.main_input_name, dict[str, Tensor]()
    has_two_towers = hasattr(config, "text_config") and hasattr(config, "vision_config")
    if "input_ids" in takes and (main == "input_ids" or has_two_towers):
        inputs |= _text(getattr(config, "text_config", config), "attention_mask" in takes)
    if "pixel_values" in takes and (main == "pixel_values" or has_two_towers):
        inputs["pixel_values"] = _image(config, folder)
    if "pixel_values" in inputs and getattr(config, "image_token_id", None) is not None:
        inputs |= _with_image_tokens(model, inputs)
    if is_dynamic and "token_type_ids" in takes and getattr(config, "type_vocab_size", 0) > 1:
        length = inputs["input_ids"].type.static_shape[1]
        inputs["token_type_ids"] = literal((np.arange(length)[None] > length // 2).astype(np.int64))
    if main in ("input_features", "input_values"):
        inputs[main] = _sound(main, folder)
    if not inputs:
        raise RefusedError(
            f"We cannot make up {main} for {type(model).__name__}. Give `inputs` by their names.",
            cause="it needs inputs",
        )
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = literal(decoder_tokens(config))
    return inputs


def decoder_tokens(config: Any) -> Any:
    """Make up as many tokens as the encoder gets, which a classifier's head relies on."""
    decoder = config.get_text_config(decoder=True)
    return _tokens(decoder, _TOKENS, getattr(decoder, "decoder_start_token_id", None))


def _with_image_tokens(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Put one token into the text for each vector that the model makes of its picture."""
    try:
        with torch.no_grad():
            pixels = torch.zeros(inputs["pixel_values"].type.static_shape)
            features = model.get_image_features(pixel_values=pixels, return_dict=True).pooler_output
    except Exception as error:
        raise RefusedError(
            f"We cannot make up a picture for {type(model).__name__}. Give --image and --text, "
            f"which its own processor prepares.\n{type(error).__name__}: {error}",
            cause="it needs inputs",
        ) from None
    count = sum(each.numel() // each.shape[-1] for each in features)
    token = model.config.image_token_id
    extended = {}
    for name, value in (("input_ids", token), ("attention_mask", 1)):
        if isinstance(text := inputs.get(name), LiteralTensor):
            values = parse_values(text.type, text.values)
            if name == "input_ids":
                values = np.where(values == token, token - 1, values)
            extended[name] = literal(np.insert(values, [1] * count, value, axis=1))
    return extended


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
    return {"input_ids": literal(ids)} | ({"attention_mask": literal(mask)} if has_mask else {})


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
    stated = _image_settings(folder)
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


def _image_settings(folder: Path) -> dict[str, Any]:
    """Read an image processor's settings, from its own file or from that of its processor."""
    if not has_processor(folder):
        return {}
    try:
        settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(folder)
    except OSError:
        return {}
    return dict(settings)


def has_processor(folder: Path) -> bool:
    return any((folder / name).exists() for name in PROCESSOR_CONFIGS)


def _sound(name: str, folder: Path) -> Tensor:
    """Make up a second of sound, in the shape that the model's own extractor gives."""
    if not has_processor(folder):
        raise RefusedError(
            f"Without {PROCESSOR_CONFIGS[0]} we cannot make up {name}. Give `inputs`.",
            cause="it needs inputs",
        )
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
    second = np.random.RandomState(0).uniform(-1, 1, extractor.sampling_rate).astype(np.float32)
    made = extractor(second, sampling_rate=extractor.sampling_rate, return_tensors="np")[name]
    return drawn(TensorType(made.shape, DTYPES["f32"]), seed=0)


def literal(array: Any) -> Tensor:
    return LiteralTensor(type=TensorType.of(array), values=show_values(array))

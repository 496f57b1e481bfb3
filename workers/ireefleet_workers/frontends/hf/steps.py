"""Any model that generates, as functions of fixed shapes: `prefill` or `encode`, and `decode`.

Nothing here knows a model by its name. What differs between models is found by calling them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from ireefleet_jobs.resolve.job import GeneratorShape
from ireefleet_jobs.tensors.types import DTYPES, TensorType
from ireefleet_workers.frontends.hf.cache import CacheLayout, open_cache, with_rows
from ireefleet_workers.frontends.hf.loading import TensorsOnly, with_floats_as
from ireefleet_workers.frontends.torch.lowering import argument_of
from ireefleet_workers.frontends.torch.tracer import zeros

CHUNK = 32
"""Tokens in one call of `prefill`. With so few, a call takes about as long as three tokens do."""

Outputs = tuple[Any, dict[str, Any]]
"""A step's logits, if it has any, and the new content of each buffer that it changes."""


def steps_of(module: TensorsOnly, shape: GeneratorShape) -> "Steps":
    if hasattr(module.model, "set_experts_implementation"):
        module.model.set_experts_implementation("batched_mm")  # The others sort by data.
    with torch.no_grad():
        return (EncoderDecoderSteps if shape.source else DecoderSteps)(module, shape)


class Steps:
    """Each function takes its own inputs and then all the buffers, which it changes in place."""

    inputs: dict[str, dict[str, TensorType]]
    """For each function, its own inputs."""
    buffers: dict[str, TensorType]
    _cache_key: str
    _layout: CacheLayout
    _prefix = ""
    """What the names of its decoder's inputs start with."""

    def __init__(self, module: TensorsOnly, shape: GeneratorShape) -> None:
        assert shape.cache_length
        self.model = module.model
        self.cache_length = shape.cache_length
        self.chunk = min(CHUNK, shape.cache_length)
        self._dtype = module.dtype
        self._takes = module.takes

    def new_buffers(self) -> list[Any]:
        return [zeros(each) for each in self.buffers.values()]

    def call(self, function: str, tensors: Sequence[Any]) -> Outputs:
        count = len(self.inputs[function])
        buffers = dict(zip(self.buffers, tensors[count:], strict=True))
        outputs: Outputs = getattr(self, function)(*tensors[:count], buffers)
        return outputs

    def call_in_place(self, function: str, tensors: Sequence[Any]) -> Any:
        logits, changed = self.call(function, tensors)
        for name, buffer in zip(self.buffers, tensors[len(self.inputs[function]) :], strict=True):
            if name in changed:
                buffer.copy_(changed[name])
        return logits

    def export(self, function: str, *, in_place: bool = True) -> Any:
        """Export a function. Unless it works in place, it also returns what it would write."""
        examples = (*map(zeros, self.inputs[function].values()), *self.new_buffers())
        with torch.no_grad():
            return torch.export.export(_Function(self, function, in_place), examples, strict=False)

    def _find_cache(self, outputs: Any) -> Any:
        """Find the cache among a call's outputs. Its key is also the input that takes it."""
        caches = {k: v for k, v in outputs.items() if type(v).__name__.endswith("Cache")}
        self._cache_key, cache = next(iter(caches.items()), ("", None))
        return cache

    def _types_of(self, name: str, layout: CacheLayout) -> dict[str, TensorType]:
        type = argument_of(torch.zeros((), dtype=self._dtype), "").type
        assert type
        shapes = zip(_names(name, layout), layout.shapes, strict=True)
        return {each: TensorType(shape, type.dtype) for each, shape in shapes}

    def _advance(
        self, tokens: Any, start: Any, last: Any, buffers: dict[str, Any], **more: Any
    ) -> Outputs:
        """Run the decoder on tokens from position `start`. Its logits are those at index `last`."""
        names = _names("cache", self._layout)
        own = open_cache(self._layout, [buffers[name] for name in names], start)
        count = tokens.shape[1]
        mask = torch.arange(self.cache_length) <= start + last
        positions = start.clamp(0, self.cache_length - count) + torch.arange(count)
        optional = {
            f"{self._prefix}attention_mask": mask[None].to(torch.int64),
            f"{self._prefix}position_ids": positions[None],
            **({"logits_to_keep": last} if count > 1 else {}),
        }
        logits = self.model(
            **{f"{self._prefix}input_ids": tokens, self._cache_key: self._whole(own, buffers)},
            **{name: value for name, value in optional.items() if self._takes(name)},
            **more,
            use_cache=True,
            return_dict=True,
        ).logits[0]
        if logits.shape[0] > 1:
            logits = logits.index_select(0, last)
        new_rows = zip(names, self._layout.joined(own.layers), strict=True)
        changed = {name: with_rows(buffers[name], rows, start) for name, rows in new_rows}
        return logits[0].to(torch.float32), changed

    def _whole(self, own: Any, buffers: dict[str, Any]) -> Any:
        """Give the cache that the model takes, around that of its decoder's own tokens."""
        return own


class DecoderSteps(Steps):
    def __init__(self, module: TensorsOnly, shape: GeneratorShape) -> None:
        super().__init__(module, shape)
        outputs = self.model(input_ids=zeros(_i64(1, 2)), use_cache=True, return_dict=True)
        self._layout = CacheLayout.of(self._find_cache(outputs), self.cache_length, self.model)
        self.buffers = self._types_of("cache", self._layout)
        self.inputs = {
            "prefill": {"tokens": _i64(1, self.chunk), "start": _i64(1), "last": _i64(1)},
            "decode": {"token": _i64(1, 1), "position": _i64(1)},
        }

    def prefill(self, tokens: Any, start: Any, last: Any, buffers: dict[str, Any]) -> Outputs:
        return self._advance(tokens, start, last, buffers)

    def decode(self, token: Any, position: Any, buffers: dict[str, Any]) -> Outputs:
        return self._advance(token, position, 0, buffers)


class EncoderDecoderSteps(Steps):
    """`encode` leaves the keys and values of cross attention in buffers of their own."""

    _prefix = "decoder_"

    def __init__(self, module: TensorsOnly, shape: GeneratorShape) -> None:
        super().__init__(module, shape)
        assert shape.source
        self._is_text = shape.source.dtype.is_exact
        outputs = self._start(zeros(shape.source), {})
        cache = self._find_cache(outputs)
        own, cross = (
            getattr(cache, f"{kind}_attention_cache", cache) for kind in ("self", "cross")
        )
        self._encoded_shape = outputs.encoder_last_hidden_state.shape
        self._layout = CacheLayout.of(own, self.cache_length, self.model)
        self._cross = CacheLayout.of(cross, self._encoded_shape[1], self.model)
        self.buffers = self._types_of("cache", self._layout) | self._types_of("cross", self._cross)
        source = {"features": shape.source}
        if self._is_text:
            source = {"tokens": shape.source, "length": _i64(1)}
            self.buffers["mask"] = shape.source
        self.inputs = {"encode": source, "decode": {"token": _i64(1, 1), "position": _i64(1)}}

    def encode(self, *arguments: Any) -> Outputs:
        source, *length, _ = arguments
        masks = {}
        if self._is_text:
            masks["mask"] = (torch.arange(source.shape[1]) < length[0])[None].to(torch.int64)
        cache = self._start(source, masks)[self._cache_key]
        joined = self._cross.joined(cache.cross_attention_cache.layers)
        return None, dict(zip(_names("cross", self._cross), joined, strict=True)) | masks

    def decode(self, token: Any, position: Any, buffers: dict[str, Any]) -> Outputs:
        # The decoder reads only the shape of this, since it finds the keys and values cached.
        encoded = BaseModelOutput(torch.zeros(self._encoded_shape, dtype=self._dtype))
        masks = {"attention_mask": buffers["mask"]} if self._is_text else {}
        return self._advance(token, position, 0, buffers, encoder_outputs=encoded, **masks)

    def _start(self, source: Any, masks: dict[str, Any]) -> Any:
        """Run the whole model for one token, which is how it computes cross attention's cache."""
        inputs = {self.model.main_input_name: with_floats_as(self._dtype, source)}
        if masks:
            inputs["attention_mask"] = masks["mask"]
        first = torch.zeros((1, 1), dtype=torch.int64)
        return self.model(**inputs, decoder_input_ids=first, use_cache=True, return_dict=True)

    def _whole(self, own: Any, buffers: dict[str, Any]) -> Any:
        cross = open_cache(self._cross, [buffers[name] for name in _names("cross", self._cross)])
        return cache_utils.EncoderDecoderCache(own, cross)


class _Function(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, steps: Steps, name: str, in_place: bool) -> None:
        super().__init__()
        self.model = steps.model
        self._steps = steps
        self._name = name
        self._in_place = in_place

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        if self._in_place:
            outputs = [self._steps.call_in_place(self._name, tensors)]
        else:
            logits, changed = self._steps.call(self._name, tensors)
            outputs = [logits, *changed.values()]
        return tuple(each for each in outputs if each is not None)


def _names(name: str, layout: CacheLayout) -> list[str]:
    return [f"{name}{index or ''}" for index in range(len(layout.shapes))]


def _i64(*shape: int) -> TensorType:
    return TensorType(shape, DTYPES["i64"])

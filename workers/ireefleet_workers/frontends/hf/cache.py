"""A model's cache of keys and values, as a few tensors of a fixed length.

The keys and values of all layers lie in one tensor of `[heads, positions, width]`, or in one for
each width. A step reads that as it was, with its new rows laid over it, and writes those rows once,
at its end. IREE 3.14 still copies the tensor twice in each call, so a longer cache makes each token
slower.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import cache_utils

from ireefleet_workers.runner.wire import UnsupportedError

_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class Slot(NamedTuple):
    """Where the keys, or the values, of one layer lie."""

    buffer: int
    heads: slice


@dataclass(frozen=True)
class CacheLayout:
    shapes: list[tuple[int, int, int]]
    """Of the buffers."""
    layers: list[tuple[Slot, Slot]]

    @staticmethod
    def of(cache: Any, length: int, model: Any) -> "CacheLayout":
        """Lay out a cache that the model has filled, for so many positions."""
        layers = getattr(cache, "layers", None)
        odd = (
            each for each in layers or () if type(each) not in _PLAIN_LAYERS or each.keys is None
        )
        if not layers or (layer := next(odd, None)):
            kind = type(layer if layers else cache).__name__ if cache is not None else "none"
            raise UnsupportedError(
                f"{type(model).__name__} cannot generate here: its cache ({kind}) is not made of "
                "keys and values alone, the one kind that ireefleet can express. IREE never saw "
                "it. To check a single pass, use --text in place of --prompt.",
                cause="its cache cannot be expressed",
            )
        heads_by_width: dict[int, int] = {}

        def place(tensor: Any) -> Slot:
            _, heads, _, width = tensor.shape
            first = heads_by_width.setdefault(width, 0)
            heads_by_width[width] += heads
            return Slot(list(heads_by_width).index(width), slice(first, first + heads))

        slots = [(place(each.keys), place(each.values)) for each in layers]
        return CacheLayout([(n, length, width) for width, n in heads_by_width.items()], slots)

    def joined(self, layers: Sequence[Any]) -> list[Any]:
        """Join the `keys` and `values` of each layer into one tensor for each buffer."""
        parts: list[list[Any]] = [[] for _ in self.shapes]
        for layer, slots in zip(layers, self.layers, strict=True):
            for slot, tensor in zip(slots, (layer.keys, layer.values), strict=True):
                parts[slot.buffer].append(tensor[0])
        return [torch.cat(each) for each in parts]


class _FixedLayer(cache_utils.CacheLayerMixin):  # type: ignore[misc]
    """A layer whose keys and values are all there, as those of an encoder are."""

    def __init__(self, keys: Any, values: Any) -> None:
        super().__init__()
        self.keys = keys
        self.values = values
        self.is_initialized = True
        self._length = keys.shape[2]

    def lazy_initialization(self, *_: Any) -> None:
        """Do nothing, since it starts with its tensors."""

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        return self.keys, self.values

    def get_mask_sizes(self, _: Any) -> tuple[int, int]:
        return self._length, 0

    def get_seq_length(self) -> Any:
        return self._length

    def get_max_length(self) -> int:
        return int(self._length)


class _GrowingLayer(_FixedLayer):
    """A decoder's own layer. After `update`, its `keys` and `values` are the new ones alone."""

    def __init__(self, keys: Any, values: Any, start: Any) -> None:
        super().__init__(keys, values)
        self._start = start

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        merged = self._merged(self.keys, keys), self._merged(self.values, values)
        self.keys = keys
        self.values = values
        return merged

    def get_seq_length(self) -> Any:
        # The input itself: on an element of a computed tensor, the compiler runs out of memory.
        return self._start.reshape(())

    def _merged(self, old: Any, new: Any) -> Any:
        """Lay the new rows over the old ones. By products, since Vulkan cannot compile `where`."""
        positions = self._start + torch.arange(new.shape[2])
        is_at = (torch.arange(self._length)[:, None] == positions).to(new.dtype)
        spread = is_at * new if new.shape[2] == 1 else is_at @ new
        return old.to(new.dtype) * (1 - is_at.sum(1, keepdim=True)) + spread


def open_cache(layout: CacheLayout, buffers: Sequence[Any], start: Any = None) -> Any:
    """Give a cache for transformers. With a `start`, it takes new tokens from that position."""
    tensors = (
        [buffers[slot.buffer][slot.heads][None] for slot in slots] for slots in layout.layers
    )
    layers = [
        _FixedLayer(keys, values) if start is None else _GrowingLayer(keys, values, start)
        for keys, values in tensors
    ]
    return cache_utils.Cache(layers=layers)


def with_rows(buffer: Any, rows: Any, start: Any) -> Any:
    """Give a buffer with these rows from `start` on. No `start` makes it write past its end."""
    heads, length, width = buffer.shape
    count = rows.shape[1]
    # In 32 bits, since IREE cannot compile this for Vulkan's usual profile in 64.
    rows_of_heads, offsets = (torch.arange(each, dtype=torch.int32) for each in (heads, count))
    positions = start.clamp(0, length - count).to(torch.int32) + offsets
    places = (rows_of_heads[:, None] * length + positions).reshape(-1)
    flat = buffer.reshape(-1, width).index_put((places,), rows.reshape(-1, width).to(buffer.dtype))
    return flat.reshape(buffer.shape)

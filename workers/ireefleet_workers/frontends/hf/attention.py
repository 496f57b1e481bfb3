"""Attention for heads that share their keys and values, without a copy of those for each head."""

import sys
from typing import Any

import transformers
from transformers import masking_utils

_NAME = "ireefleet_grouped"


def group_attention(model: Any) -> None:
    """Have a model treat the heads of a group as further queries of one head.

    Plain attention repeats the whole cache for each head of a group, in every layer and step.
    """
    if any(getattr(each, "num_key_value_groups", 1) > 1 for each in model.modules()):
        transformers.AttentionInterface.register(_NAME, _grouped)
        transformers.AttentionMaskInterface.register(_NAME, masking_utils.eager_mask)
        model.set_attn_implementation(_NAME)


class _WithoutGroups:
    """Stands for an attention layer, and says that each of its heads has keys of its own."""

    num_key_value_groups = 1

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _grouped(
    layer: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Any, None]:
    """The arithmetic stays the model's own, with whatever it adds, such as a cap on the scores."""
    own = sys.modules[type(layer).__module__].eager_attention_forward
    _, heads, count, width = query.shape
    groups = heads // key.shape[1]
    query = query.reshape(1, key.shape[1], groups * count, width)
    if attention_mask is not None and count > 1:
        attention_mask = attention_mask.repeat(1, 1, groups, 1)
    output, _ = own(_WithoutGroups(layer), query, key, value, attention_mask, **options)
    by_group = output.reshape(groups, count, key.shape[1], -1)
    return by_group.permute(1, 2, 0, 3).reshape(1, count, heads, -1), None

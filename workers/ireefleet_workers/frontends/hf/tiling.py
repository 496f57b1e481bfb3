"""Lay out a model's matrices in the order in which a CPU reads them, before it is exported.

A token reads every weight once, so its time is that of reading memory. IREE's own data tiling
reorders the weights when the module loads, and so holds them twice. Here the archive has them in
that order already: in panels of a few columns, each of which is read straight through.
"""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

_COLUMNS = 8
"""IREE then works on a few panels at once, and a core reads several streams faster than one."""
_FEWEST_ELEMENTS = 1 << 10


class TiledLinear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, panels: Any, bias: Any, columns: int) -> None:
        super().__init__()
        self.weight = panels
        self.bias = bias
        self.out_features = columns

    def forward(self, x: Any) -> Any:
        """Compute in f32. IREE widens each weight as it reads it, so none is held twice."""
        count, depth, _ = self.weight.shape
        rows = x.reshape(1, -1, depth).float()
        products = torch.bmm(rows.expand(count, -1, -1), self.weight.float())
        y = products.transpose(0, 1).reshape(rows.shape[1], -1)[:, : self.out_features]
        y = y.reshape(*x.shape[:-1], self.out_features)
        return (y if self.bias is None else y + self.bias.float()).to(x.dtype)


class _TiledEmbedding(torch.nn.Embedding):  # type: ignore[misc]
    """Looks its rows up in the panels of the output layer, with which it shares its weight."""

    def forward(self, tokens: Any) -> Any:
        flat = tokens.reshape(-1)
        panel = torch.div(flat, _COLUMNS, rounding_mode="trunc")
        panels = self.weight.index_select(0, panel)
        column = (flat - panel * _COLUMNS).reshape(-1, 1, 1).expand(-1, panels.shape[1], 1)
        return panels.gather(2, column).reshape(*tokens.shape, -1)


def tile_weights(model: Any) -> None:
    """Replace each plain linear layer. Code that reads such a layer's weight will then fail."""
    embeddings = [each for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    tied: dict[int, Any] = {}
    for parent in [each for each in model.modules() if next(each.children(), None) is not None]:
        for name in list(parent._modules):
            layer = parent._modules[name]
            if (
                type(layer) not in (torch.nn.Linear, Conv1D)
                or layer.weight.numel() < _FEWEST_ELEMENTS
            ):
                continue
            by_output = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            panels = _panels_of(by_output.detach())
            if any(each.weight is layer.weight for each in embeddings):
                panels = tied.setdefault(id(layer.weight), panels)
            setattr(parent, name, TiledLinear(panels, layer.bias, by_output.shape[0]))
    for embedding, panels in [(each, tied.get(id(each.weight))) for each in embeddings]:
        if panels is not None:
            # A subclass keeps its own `forward`, such as one that scales what its base gives.
            own = () if type(embedding) is torch.nn.Embedding else (type(embedding),)
            embedding.__class__ = type(type(embedding).__name__, (*own, _TiledEmbedding), {})
            embedding.weight = panels


def _panels_of(by_output: Any) -> Any:
    padded = torch.nn.functional.pad(by_output, (0, 0, 0, -len(by_output) % _COLUMNS))
    panels = padded.reshape(-1, _COLUMNS, by_output.shape[1]).transpose(1, 2)
    return torch.nn.Parameter(panels.contiguous(), requires_grad=False)

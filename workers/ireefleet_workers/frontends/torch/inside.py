"""Watch PyTorch's operations for ties and NaNs, about which a sound module may differ from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ireefleet_jobs.tensors.types import Array, as_array
from ireefleet_workers.frontends import HIDDEN_NAN, ORDER_OF_TIES

_PLACE_OF_DIM = {"topk": 2, "sort": 1, "argsort": 1, "argmax": 1, "argmin": 1, "max": 1, "min": 1}
_IN_ANY_ORDER = ("topk", "sort", "argsort")
"""PyTorch promises no order among equal values for these, unless they are told to be stable."""
_WITH_A_DOMAIN = (
    *("log", "log2", "log10", "log1p", "logit", "sqrt", "rsqrt", "pow", "div", "true_divide"),
    *("acos", "asin", "acosh", "atanh", "erfinv"),
)


class OtherChoices(TorchFunctionMode):  # type: ignore[misc]
    """Runs a model with ties broken from the other end, and a number for each NaN that it makes."""

    def __init__(self, inputs: Sequence[Any], replaces_nans: bool) -> None:
        super().__init__()
        self._inputs = inputs
        self._replaces_nans = replaces_nans
        self._selections: list[tuple[Any, Any, int]] = []
        self.open_choice = ""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if not args or not isinstance(args[0], torch.Tensor):
            return result
        if name in _PLACE_OF_DIM:
            return self._selected(name, func, args, kwargs, result)
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        if self._replaces_nans and name in _WITH_A_DOMAIN and is_float and result.isnan().any():
            self.open_choice = HIDDEN_NAN
            return torch.where(result.isnan(), args[0].to(result.dtype), result)
        return result

    def selection_of(self, output: Any) -> tuple[Array, int] | None:
        """The scores and their axis, if an output holds the indices that an operation chose."""
        if output.is_floating_point() or output.is_complex():
            return None
        for indices, scores, axis in reversed(self._selections):
            if torch.equal(indices.reshape(-1), output.reshape(-1).long()):
                return as_array(scores), axis
        return None

    def _selected(self, name: str, func: Any, args: Sequence[Any], kwargs: Any, result: Any) -> Any:
        scores, place = args[0], _PLACE_OF_DIM[name]
        dim = args[place] if len(args) > place else kwargs.get("dim")
        is_pair = isinstance(result, tuple | list)
        if not (is_pair or name.startswith("arg")) or not scores.ndim or not scores.numel():
            return result
        indices = result[1] if is_pair else result
        if name not in _IN_ANY_ORDER or kwargs.get("stable"):
            # Ties have an order here, but rounding decides which computed floats are tied.
            if scores.is_floating_point() and not any(scores is each for each in self._inputs):
                is_flat = dim is None and name not in _IN_ANY_ORDER
                self._record(indices, scores.reshape(-1) if is_flat else scores, dim)
            return result
        axis = -1 if dim is None else dim
        flipped = func(scores.flip(axis), *args[1:], **kwargs)
        others = scores.shape[axis] - 1 - (flipped[1] if is_pair else flipped)
        if not torch.equal(indices, others):
            self.open_choice = self.open_choice or ORDER_OF_TIES
        self._record(others, scores, axis)
        return type(result)((flipped[0], others)) if is_pair else others

    def _record(self, indices: Any, scores: Any, dim: int | None) -> None:
        self._selections.append((indices, scores.clone(), -1 if dim is None else dim))

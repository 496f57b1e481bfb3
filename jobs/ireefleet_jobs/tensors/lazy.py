"""numpy, imported on first use. A client that only submits files never needs it."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["np"]


class _Numpy:
    def __getattr__(self, name: str) -> object:
        value = getattr(import_module("numpy"), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import numpy as np
else:
    np = _Numpy()

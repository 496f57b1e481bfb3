"""A prompt for a module that generates text, and the rules by which its tokens are chosen."""

from typing import Any

from ireefleet_jobs.base.value import Value
from ireefleet_jobs.tensors.sources import Tensor
from ireefleet_jobs.tensors.types import TensorType

PROMPT = "prompt"
"""The name of the one tensor that is prepared from a sample: its tokens, or its features."""


class Decoding(Value):
    """What a host must know to generate with a module. `runner/decoding.py` reads it."""

    cache_length: int
    chunk: int
    """How many tokens one call of `prefill` takes."""
    source_length: int = 0
    """How many tokens `encode` takes, if it takes a text."""
    buffers: dict[str, TensorType]
    """The last inputs of each function. They start as zeros, and stay on the device."""
    opening: tuple[tuple[int, ...], ...] = ()
    """What the decoder after an encoder starts with. For each place it has the tokens that may
    stand there, such as Whisper's languages, of which the likeliest is taken."""
    end_tokens: tuple[int, ...] = ()
    suppressed: tuple[int, ...] = ()
    suppressed_at_first: tuple[int, ...] = ()
    forced_first: int | None = None
    repetition_penalty: float = 1.0

    def for_a_runner(self) -> dict[str, Any]:
        buffers = [
            {"shape": each.shape, "element": each.dtype.hal_code, "bytes": each.byte_size}
            for each in self.buffers.values()
        ]
        return self.model_dump(exclude={"buffers"}) | {"buffers": buffers}


class Prompt(Value):
    decoding: Decoding
    tensor: Tensor
    """Its tokens, or the features of a sound or a picture."""
    max_new_tokens: int
    lead: tuple[int, ...] = ()
    """What the reference's decoder had before its first new token."""
    reference_tokens: tuple[int, ...] = ()
    """What the reference then generated."""

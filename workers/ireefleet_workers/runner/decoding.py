"""Greedy generation with the functions of a module that generates text.

PyTorch, a runner and a user's own process all go through this one loop. It needs only numpy, since
each shipped script gets a copy of it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

Rules = Mapping[str, Any]
"""The sizes of the module, and the tokens that the model treats apart from the others."""
Step = Callable[..., Any]
"""Calls a function by its name, with these arrays and then the buffers. Gives its logits."""

_BUILD_AGAIN = "build the module with a longer cache, if the model has more positions."


def new_tokens(
    step: Step, rules: Rules, prompt: Any, most: int, fed: Sequence[int] = ()
) -> Iterator[int]:
    """Yield each token that the module chooses, up to its end token or the `most`.

    `prompt` holds tokens, or an encoder's features. With `fed`, which is a whole sequence from the
    start of the cache, the module goes on from those tokens and not from its own choices.
    """
    require_room(rules, prompt, most)
    if rules["opening"]:
        history, logits = _encode(step, rules, prompt, fed)
    else:
        history, logits = _prefill(step, rules, prompt)
    for count in range(most):
        token = choose(logits, rules, history, is_first=count == 0)
        yield token
        token = fed[len(history)] if fed else token
        if token in rules["end_tokens"] or count == most - 1:
            return
        logits = _decode(step, history, token)


def require_room(rules: Rules, prompt: Any, most: int) -> None:
    """Raise `ValueError` unless the prompt and all the new tokens fit."""
    if most < 1:
        raise ValueError("max_new_tokens must be at least 1.")
    if not prompt.size:
        raise ValueError("The prompt is empty. Write something.")
    if prompt.size > rules["source_length"] > 0:
        raise ValueError(
            f"The prompt is too long: it has {prompt.size:,} tokens, and the encoder takes "
            f"{rules['source_length']:,}. Shorten it, or {_BUILD_AGAIN}"
        )
    if (needed := (len(rules["opening"]) or prompt.size) + most) > rules["cache_length"]:
        raise ValueError(
            f"It is too long: the prompt and {most:,} new tokens take {needed:,}, and the cache "
            f"holds {rules['cache_length']:,}. Ask for fewer, or {_BUILD_AGAIN}"
        )


def choose(logits: Any, rules: Rules, history: Sequence[int], *, is_first: bool) -> int:
    """Pick the next token as the greedy `generate` of transformers does."""
    if is_first and rules["forced_first"] is not None:
        return int(rules["forced_first"])
    barred = [*rules["suppressed"], *(rules["suppressed_at_first"] if is_first else ())]
    penalty = np.float32(rules["repetition_penalty"])
    if barred or penalty != 1:
        logits = logits.copy()
        seen = logits[list(history)]
        logits[list(history)] = np.where(seen < 0, seen * penalty, seen / penalty)
        logits[[token for token in barred if token < len(logits)]] = -np.inf
    return int(logits.argmax())


def _prefill(step: Step, rules: Rules, prompt: Any) -> tuple[list[int], Any]:
    chunk = rules["chunk"]
    for next_token in range(0, len(prompt), chunk):
        # A padded chunk must not reach past the cache, so the last may repeat a few tokens.
        start = min(next_token, rules["cache_length"] - chunk)
        tokens = prompt[start : start + chunk]
        logits = step("prefill", _padded(tokens, chunk), _i64([start]), _i64([len(tokens) - 1]))
    return prompt.tolist(), logits


def _encode(step: Step, rules: Rules, prompt: Any, fed: Sequence[int]) -> tuple[list[int], Any]:
    if rules["source_length"]:
        step("encode", _padded(prompt, rules["source_length"]), _i64([len(prompt)]))
    else:
        step("encode", prompt)
    history: list[int] = []
    logits: Any = None
    for candidates in rules["opening"]:
        best = logits[list(candidates)].argmax() if len(candidates) > 1 else 0
        logits = _decode(step, history, fed[len(history)] if fed else candidates[best])
    return history, logits


def _decode(step: Step, history: list[int], token: int) -> Any:
    history.append(token)
    return step("decode", _i64([[token]]), _i64([len(history) - 1]))


def _padded(tokens: Any, length: int) -> Any:
    padded = np.zeros((1, length), np.int64)
    padded[0, : len(tokens)] = tokens
    return padded


def _i64(values: Any) -> Any:
    return np.array(values, np.int64)

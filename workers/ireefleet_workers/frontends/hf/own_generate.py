"""A model's own greedy `generate`, watched for its tokens, its logits and its times."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from ireefleet_jobs.tensors.types import Array, as_array
from ireefleet_workers.frontends.hf.loading import TensorsOnly, with_floats_as
from ireefleet_workers.frontends.torch import to_tensor
from ireefleet_workers.runner.wire import RefusedError

_FOLLOWED = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "repetition_penalty"),
}
_OF_NO_MATTER = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "max_length"),
    *("max_new_tokens", "use_cache", "cache_implementation", "transformers_version"),
    *("output_attentions", "output_hidden_states", "early_stopping", "length_penalty"),
}
"""Greedy generation has no use for these, or the job states them itself."""


@dataclass
class OwnRun:
    lead: list[int] = field(default_factory=list)
    """What its decoder had before the first new token."""
    tokens: list[int] = field(default_factory=list)
    logits: list[Array] = field(default_factory=list)
    """For each new token, as the model gave them, before any was barred."""
    moments: list[float] = field(default_factory=list)
    """The `perf_counter` at which each was chosen."""


class OwnGenerate:
    """Sets the model to greedy generation, with only those settings that our loop follows."""

    def __init__(self, module: TensorsOnly) -> None:
        self._module = module
        model = module.model
        if not model.can_generate():
            raise RefusedError(
                f"{type(model).__name__} does not generate text. To check it on a text, use --text "
                "in place of --prompt.",
                cause="it does not generate text",
            )
        stated = model.generation_config.to_diff_dict()
        of_transformers = vars(transformers.GenerationConfig()).keys()
        dropped = (stated.keys() & of_transformers) - _FOLLOWED
        self.ignored = sorted(k for k in dropped - _OF_NO_MATTER if stated[k] and k[0] != "_")
        kept = {key: value for key, value in stated.items() if key not in dropped}
        model.generation_config = self._settings = transformers.GenerationConfig(**kept)

    @property
    def warnings(self) -> list[str]:
        if not self.ignored:
            return []
        return [f"It generates greedily, without the model's own {', '.join(self.ignored)}."]

    def rules(self, lead: Sequence[int]) -> dict[str, Any]:
        """Give the fields of a `Decoding` that say how tokens are chosen, from a run's lead."""
        settings = self._settings
        languages = tuple(getattr(settings, "lang_to_id", {}).values())
        opening = (languages if token in languages else (token,) for token in lead)
        has_encoder = self._module.model.config.is_encoder_decoder
        return {
            "opening": tuple(opening) if has_encoder else (),
            "end_tokens": _as_tuple(settings.eos_token_id),
            "suppressed": _as_tuple(settings.suppress_tokens),
            "suppressed_at_first": _as_tuple(settings.begin_suppress_tokens),
            "forced_first": settings.forced_bos_token_id
            if has_encoder and len(lead) == 1
            else None,
            "repetition_penalty": settings.repetition_penalty or 1.0,
        }

    def run(self, prompt: Array, most: int, *, is_timed: bool = False) -> OwnRun:
        """Generate from tokens or features. A timed run keeps no logits, and has no end token."""
        model, found = self._module.model, OwnRun()
        ends = () if is_timed else _as_tuple(self._settings.eos_token_id)

        def note_token(sequence: Any, _: Any, **__: Any) -> Any:
            found.moments.append(time.perf_counter())
            *lead, token = sequence[0].tolist()
            found.lead = found.lead or lead
            found.tokens.append(token)
            if token in ends or len(found.tokens) == most:
                raise _FinishedError  # Whisper would go on to a further segment.
            return torch.zeros(1, dtype=torch.bool)

        def note_logits(_: Any, __: Any, outputs: Any) -> None:
            if not is_timed:
                found.logits.append(as_array(outputs.logits[0, -1].float()).copy())

        tensor = with_floats_as(self._module.dtype, to_tensor(prompt))
        inputs = {model.main_input_name: tensor}
        if not tensor.is_floating_point():
            inputs = {"input_ids": tensor[None], "attention_mask": torch.ones_like(tensor[None])}
        options = {"min_new_tokens": most} if is_timed else {}
        watching = transformers.StoppingCriteriaList([note_token])
        with model.register_forward_hook(note_logits), suppress(_FinishedError):
            model.generate(
                **inputs, **options, max_new_tokens=most, stopping_criteria=watching, use_cache=True
            )
        del found.logits[: -len(found.tokens)]  # Whisper first makes a call to find the language.
        return found


class _FinishedError(Exception):
    """Ends a `generate` from within."""


def _as_tuple(tokens: int | Sequence[int] | None) -> tuple[int, ...]:
    return (tokens,) if isinstance(tokens, int) else tuple(tokens or ())

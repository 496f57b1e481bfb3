"""Put a model's outputs in its own terms, as the pipeline of its task does."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ireefleet_jobs.spec.samples import ModelTask
from ireefleet_jobs.tensors.types import Array
from ireefleet_workers.frontends.hf.preprocessor import Preprocessor

NOTHING = "(nothing)"
_LONGEST_SPAN = 15
_LEAST_SCORE = 0.5


@dataclass(frozen=True)
class AnswerReader:
    """Reads the outputs for one input. A method gives None where they have no such meaning."""

    preprocessor: Preprocessor
    text: str | None
    context: str | None
    outputs: Mapping[str, Array]

    def read(self, task: ModelTask) -> str | None:
        readers: dict[ModelTask, Callable[[], str | None]] = {
            ModelTask.TOKEN_CLASSIFICATION: self._entities,
            ModelTask.QUESTION_ANSWERING: self._span,
            ModelTask.FILL_MASK: self._masked_words,
            ModelTask.TEXT_GENERATION: self._next_token,
            ModelTask.SPEECH_RECOGNITION: self._transcript,
            ModelTask.OBJECT_DETECTION: self._objects,
        }
        words = readers.get(task, self._labels)()
        if words is not None and np.isnan(self._logits).any():
            return "(NaN)"
        return NOTHING if words == "" else words

    @property
    def _logits(self) -> Array:
        return self.outputs.get("logits", next(iter(self.outputs.values()))).astype(np.float64)

    @property
    def _names(self) -> Mapping[int, str]:
        names: Mapping[int, str] = self.preprocessor.config.id2label or {}
        return names

    def _labels(self) -> str | None:
        """Give the top label of each row. A single output is a score, and no label."""
        logits = self._logits
        if logits.ndim != 2 or logits.shape[1] != len(self._names) or len(self._names) < 2:
            return None
        if getattr(self.preprocessor.config, "problem_type", "") == "multi_label_classification":
            rows = (np.flatnonzero(row > 0) for row in logits)
            return "; ".join(", ".join(self._names[int(index)] for index in row) for row in rows)
        return "; ".join(self._names[index] for index in logits.argmax(axis=1))

    def _entities(self) -> str | None:
        """Group tokens by their tags, as the pipeline's aggregation `simple` does."""
        if not self._is_of_the_text(len(self._names)):
            return None
        tokenizer = self.preprocessor.tokenizer
        encoded = self._encoded(return_special_tokens_mask=True)
        tokens = tokenizer.convert_ids_to_tokens(encoded["input_ids"])
        groups: list[tuple[str, list[str]]] = []
        for token, is_special, row in zip(
            tokens, encoded["special_tokens_mask"], self._logits[0], strict=False
        ):
            label = self._names[int(row.argmax())]
            tag = label[2:] if label[:2] in ("B-", "I-") else label
            if is_special:
                continue
            if groups and groups[-1][0] == tag and not label.startswith("B-"):
                groups[-1][1].append(token)
            else:
                groups.append((tag, [token]))
        words = ((tag, tokenizer.convert_tokens_to_string(own).strip()) for tag, own in groups)
        return "; ".join(f"{tag}: {word}" for tag, word in words if tag != "O")

    def _span(self) -> str | None:
        """Find the stretch of the context whose start and end score best together."""
        if not (self.text and self.context) or len(self.outputs) < 2:
            return None
        first, second, *_ = self.outputs.values()
        starts = self.outputs.get("start_logits", first).reshape(-1).astype(np.float64)
        ends = self.outputs.get("end_logits", second).reshape(-1).astype(np.float64)
        encoded = self._encoded(return_offsets_mapping=True)
        places = np.flatnonzero([part == 1 for part in encoded.sequence_ids()])
        if not places.size:
            return ""
        lengths = places[None] - places[:, None]
        scores = starts[places][:, None] + ends[places][None]
        scores[(lengths < 0) | (lengths >= _LONGEST_SPAN)] = -np.inf
        start, end = places[list(np.unravel_index(scores.argmax(), scores.shape))]
        offsets = encoded["offset_mapping"]
        return self.context[offsets[start][0] : offsets[end][1]]

    def _masked_words(self) -> str | None:
        if not self._is_of_the_text():
            return None
        tokenizer = self.preprocessor.tokenizer
        masks = np.flatnonzero(np.array(self._encoded()["input_ids"]) == tokenizer.mask_token_id)
        best = self._logits[0, masks].argmax(axis=-1)
        return "; ".join(tokenizer.decode([token]).strip() for token in best) or None

    def _next_token(self) -> str | None:
        if not self._is_of_the_text():
            return None
        last = len(self._encoded()["input_ids"]) - 1
        return str(self.preprocessor.tokenizer.decode([self._logits[0, last].argmax()]))

    def _transcript(self) -> str | None:
        if self._logits.ndim != 3 or not self.preprocessor.has_tokenizer:
            return None
        return "; ".join(self.preprocessor.tokenizer.batch_decode(self._logits.argmax(axis=-1)))

    def _objects(self) -> str | None:
        """Count what is found with over half the score. A class beyond the labels means nothing."""
        logits = self._logits
        if logits.ndim != 3 or logits.shape[2] - len(self._names) not in (0, 1):
            return None
        if logits.shape[2] == len(self._names):
            scores = 1 / (1 + np.exp(-logits[0]))
        else:
            powers = np.exp(logits[0] - logits[0].max(axis=-1, keepdims=True))
            scores = (powers / powers.sum(axis=-1, keepdims=True))[:, :-1]
        found = Counter(self._names[int(index)] for index in np.nonzero(scores > _LEAST_SCORE)[1])
        return ", ".join(f"{count} × {name}" for name, count in sorted(found.items()))

    def _is_of_the_text(self, width: int | None = None) -> bool:
        """Whether the logits have a row for each token of a text that is known."""
        shape = self._logits.shape
        return bool(self.text) and len(shape) == 3 and shape[0] == 1 and width in (None, shape[2])

    def _encoded(self, **options: bool) -> Any:
        assert self.text
        return self.preprocessor.encode(self.text, self.context, self._logits.shape[1], **options)

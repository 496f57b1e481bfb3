"""Which task a class of transformers does, by that library's own tables."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from ireefleet_jobs.spec.samples import ModelTask

_TABLES = {
    ModelTask.TEXT_CLASSIFICATION: ("SequenceClassification", "SEQUENCE_CLASSIFICATION"),
    ModelTask.IMAGE_CLASSIFICATION: ("ImageClassification", "IMAGE_CLASSIFICATION"),
    ModelTask.AUDIO_CLASSIFICATION: ("AudioClassification", "AUDIO_CLASSIFICATION"),
    ModelTask.TOKEN_CLASSIFICATION: ("TokenClassification", "TOKEN_CLASSIFICATION"),
    ModelTask.QUESTION_ANSWERING: ("QuestionAnswering", "QUESTION_ANSWERING"),
    ModelTask.TEXT_GENERATION: ("CausalLM", "CAUSAL_LM"),
    ModelTask.FILL_MASK: ("MaskedLM", "MASKED_LM"),
    ModelTask.SPEECH_RECOGNITION: ("CTC", "CTC"),
    ModelTask.OBJECT_DETECTION: ("ObjectDetection", "OBJECT_DETECTION"),
}
"""For each task, how the names of its automatic class and of its table of classes end."""


def auto_class_for(task: ModelTask) -> Any:
    if task not in _TABLES:
        return transformers.AutoModel
    return getattr(transformers, f"AutoModelFor{_TABLES[task][0]}")


def task_of(kind: Any) -> ModelTask | None:
    """Find the task of a model's class, or of an automatic one."""
    if kind is None:
        return None
    for task, (_, table) in _TABLES.items():
        rows = getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").values()
        names = {name for row in rows for name in ((row,) if isinstance(row, str) else row)}
        if kind.__name__ in names or kind is auto_class_for(task):
            return task
    return None

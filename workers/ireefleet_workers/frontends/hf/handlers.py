"""What the child of this frontend does for samples, whichever frontend their model has."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.base.text import shorten
from ireefleet_jobs.protocol.samples import InterpretRequest, PrepareRequest
from ireefleet_jobs.resolve.job import Sample
from ireefleet_jobs.tensors.types import TensorType, raw_bytes
from ireefleet_workers.frontends import Source
from ireefleet_workers.frontends.hf.answers import AnswerReader
from ireefleet_workers.frontends.hf.preprocessor import Preprocessor
from ireefleet_workers.runner.wire import BrokenInstallationError, Buffer, Header, Response

_preprocessor = lru_cache(maxsize=1)(Preprocessor)


def prepare(source: Source, request: Header, data: list[bytearray]) -> Response:
    """Reply with each sample's problem, or with the types of its tensors, whose bytes follow."""
    asked = PrepareRequest.model_validate_json(request["request"])
    preprocessor = _preprocessor(source.path, source.model.task)
    files = iter(data)
    described: list[Header] = []
    buffers: list[Buffer] = []
    for sample in asked.samples:
        contents = [bytes(next(files)) for _ in sample.files]
        try:
            made = preprocessor.tensors_of(sample, contents, asked.arguments)
        except (MemoryError, ImportError, BrokenInstallationError):
            raise
        except Exception as error:  # A processor refuses a sample with whatever it likes.
            described.append({"problem": _problem(sample, error)})
            continue
        types = {name: str(TensorType.of(array)) for name, array in made.arrays.items()}
        described.append({"types": types, "warnings": made.warnings})
        buffers += map(raw_bytes, made.arrays.values())
    try:
        task = preprocessor.task
    except InputError:  # Its config does not load, which each sample or the import has said.
        task = None
    return {"samples": described, "task": task}, buffers


def _problem(sample: Sample, error: Exception) -> str:
    names = " and ".join(file.name for file in sample.files) or repr(shorten(sample.text or "", 40))
    if isinstance(error, InputError):
        return f"{names}: {error}"
    said = str(error).strip().partition("\n")[0]
    return f"{names}: the preprocessor refuses it ({type(error).__name__}: {said}). Give another."


def interpret(source: Source, request: Header, data: list[bytearray]) -> Response:
    """Reply with what IREE and the reference answered. The data holds the outputs of both."""
    asked = InterpretRequest.model_validate_json(request["request"])
    preprocessor = _preprocessor(source.path, source.model.task)
    names = [name or str(index) for index, name in enumerate(asked.names)]
    buffers = iter(data)

    def answers() -> Iterator[str | None]:
        for side in (asked.got, asked.expected):
            outputs = {n: t.type.view(next(buffers)) for n, t in zip(names, side, strict=True)}
            yield AnswerReader(preprocessor, asked.text, asked.context, outputs).read(asked.task)

    with np.errstate(all="ignore"):
        got, expected = answers()
    if expected is None:
        return {"answer": None}, []
    return {"answer": {"got": got or "(outputs of another shape)", "expected": expected}}, []

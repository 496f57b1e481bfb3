"""What the child of this frontend does for prompts, and for the samples of any frontend's model."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

import numpy as np
import torch

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.base.text import shorten
from ireefleet_jobs.protocol.prompts import Prompt
from ireefleet_jobs.protocol.running import GenerationStep
from ireefleet_jobs.protocol.samples import InterpretRequest, PrepareRequest
from ireefleet_jobs.resolve.job import Sample
from ireefleet_jobs.tensors.traits import traits_of
from ireefleet_jobs.tensors.types import Array, TensorType, as_array, raw_bytes
from ireefleet_workers.frontends import Reference, Source
from ireefleet_workers.frontends.hf.answers import AnswerReader
from ireefleet_workers.frontends.hf.examples import literal
from ireefleet_workers.frontends.hf.generator import (
    GeneratingReference,
    checked_trace,
    load_generator,
    trace_of,
)
from ireefleet_workers.frontends.hf.own_generate import OwnGenerate, OwnRun
from ireefleet_workers.frontends.hf.preprocessor import Preprocessor
from ireefleet_workers.frontends.precision import loss_at_precision
from ireefleet_workers.frontends.reference_calls import Finding, reply_with
from ireefleet_workers.runner.sampling import TokenSampler, rounds_for, timed_tokens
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
            if asked.are_prompts:
                made = preprocessor.prompt_of(sample, contents)
            else:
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
    limits = preprocessor.prompt_limits.model_dump() if asked.are_prompts and buffers else None
    return {"samples": described, "task": task, "limits": limits}, buffers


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
            if asked.task is None:
                yield preprocessor.text_of(*outputs.values())
            else:
                yield AnswerReader(preprocessor, asked.text, asked.context, outputs).read(
                    asked.task
                )

    with np.errstate(all="ignore"):
        got, expected = answers()
    if expected is None:
        return {"answer": None}, []
    return {
        "answer": {
            "got": "(outputs of another shape)" if got is None else got,
            "expected": expected,
        }
    }, []


def generate(reference: Reference, request: Header, data: list[bytearray]) -> Response:
    """Reply with the steps of generating from a prompt, and with the logits of each."""
    assert isinstance(reference, GeneratingReference)
    prompt = Prompt.model_validate(request["prompt"])
    array = prompt.tensor.type.view(data[0])
    if request["until"] is not None:
        run = OwnRun(list(prompt.lead), list(prompt.reference_tokens))
        trace = trace_of(reference.as_compiled, prompt.decoding, array, run, request["until"])
        return reply_with([[_finding(as_array(each)) for each in trace.buffers]], ())
    run = reference.own.run(array, prompt.max_new_tokens)
    trace = checked_trace(reference.steps, prompt.decoding, array, run)
    found = [[] if logits is None else [_finding(logits)] for logits in trace.logits]
    if reference.dtype != "f32":
        narrow = trace_of(reference.as_compiled, prompt.decoding, array, run)
        right, got = ([each for each in t.logits if each is not None] for t in (trace, narrow))
        traits = loss_at_precision(right, got, reference.dtype)
        for finding in chain(*found):
            finding.note(**traits)
    steps = (
        GenerationStep(
            function=function,
            inputs=tuple(prompt.tensor if each is array else literal(each) for each in arrays),
        )
        for function, arrays in trace.calls
    )
    answered = prompt.replace(lead=tuple(run.lead), reference_tokens=tuple(run.tokens))
    reply, buffers = reply_with(found, ())
    reply["steps"] = [each.model_dump(mode="json") for each in steps]
    return reply | {"prompt": answered.model_dump(mode="json")}, buffers


def time_tokens(source: Source, request: Header, data: list[bytearray]) -> Response:
    """Time the model's own `generate` as people run it, at the module's precision."""
    prompt = Prompt.model_validate(request["prompt"])
    array, count = prompt.tensor.type.view(data[0]), timed_tokens(prompt.max_new_tokens)
    own = OwnGenerate(load_generator(source, source.model.dtype, attention=None))
    sampler = TokenSampler(lambda: own.run(array, count, is_timed=True).moments)
    seconds = request["seconds"]
    rounds = rounds_for(seconds, request["fewest"], sampler.estimate)
    samples, first_tokens = [], []
    for _ in range(rounds):
        samples.append(sampler.sample(seconds / rounds))
        first_tokens.append(sampler.first_token)
    engine = f"generate, with torch {torch.__version__} on CPU"
    return {"samples": samples, "first_tokens": first_tokens, "engine": engine}, []


def _finding(output: Array) -> Finding:
    return Finding(output, traits_of(output))

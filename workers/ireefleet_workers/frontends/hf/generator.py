"""A model that generates: exported as its steps, or run in PyTorch as their reference.

Either way, our steps are first held against the model's own `generate`. Where they differ, the
limit is ours, and IREE is never asked.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ireefleet_jobs.protocol.prompts import Decoding
from ireefleet_jobs.resolve.job import GeneratorShape
from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.types import Array, as_array
from ireefleet_workers.frontends import Reference, Source
from ireefleet_workers.frontends.hf.attention import group_attention
from ireefleet_workers.frontends.hf.loading import (
    TensorsOnly,
    class_of,
    load_model,
    require_stored_weights,
)
from ireefleet_workers.frontends.hf.own_generate import OwnGenerate, OwnRun
from ireefleet_workers.frontends.hf.steps import Steps, steps_of
from ireefleet_workers.frontends.hf.tiling import tile_weights
from ireefleet_workers.frontends.hf.widening import widen_inside
from ireefleet_workers.frontends.torch import to_tensor
from ireefleet_workers.frontends.torch.lowering import function_of
from ireefleet_workers.runner.decoding import choose, new_tokens
from ireefleet_workers.runner.wire import RefusedError, UnsupportedError

_MOST_DIFFERENCE = 2e-3
"""Of the spread of the logits. Both sides are PyTorch in f32, so only the order of sums differs."""
_TRIAL_TOKENS = 4
_PAST_THE_WINDOW = 8


@dataclass
class Trace:
    """The calls of one generation in PyTorch, with their logits."""

    calls: list[tuple[str, Sequence[Array]]] = field(default_factory=list)
    logits: "list[Array | None]" = field(default_factory=list)
    buffers: list[Any] = field(default_factory=list)
    """As the last call left them."""


class _StopError(Exception):
    """Ends a trace before a step."""


def load_generator(
    source: Source, dtype: str = "f32", attention: str | None = "eager"
) -> TensorsOnly:
    """A class that generates stays, whatever the task: as a causal model, BART has no encoder."""
    named = class_of(source.path)
    task = None if named and named.can_generate() else source.model.task
    return load_model(source.path, task, dtype, attention)


def trace_of(
    steps: Steps, decoding: Decoding, prompt: Array, own: OwnRun, until: int | None = None
) -> Trace:
    """Take our steps, fed the tokens of the model's own run, up to the step `until`."""
    trace = Trace(buffers=steps.new_buffers())

    def step(function: str, *arrays: Array) -> "Array | None":
        if len(trace.calls) == until:
            raise _StopError
        with torch.no_grad():
            logits = steps.call_in_place(function, [*map(to_tensor, arrays), *trace.buffers])
        trace.calls.append((function, arrays))
        trace.logits.append(None if logits is None else as_array(logits))
        return trace.logits[-1]

    fed = (*own.lead, *own.tokens)
    with suppress(_StopError):
        list(new_tokens(step, dict(decoding), prompt, len(own.tokens), fed))
    return trace


def checked_trace(steps: Steps, decoding: Decoding, prompt: Array, own: OwnRun) -> Trace:
    """Take our steps, and require that they give what the model's own `generate` gave."""
    name = type(steps.model).__name__
    with _as_our_limit(name):
        trace = trace_of(steps, decoding, prompt, own)
    history = list(own.lead)
    ours = trace.logits[-len(own.tokens) :]
    for index, (token, right, got) in enumerate(zip(own.tokens, own.logits, ours, strict=True)):
        assert got is not None
        allowed = _MOST_DIFFERENCE * float(right[np.isfinite(right)].std())
        if not np.allclose(got, right, rtol=1e-4, atol=allowed, equal_nan=True):
            difference = (
                f"the logits of new token {index + 1} differ by {np.abs(got - right).max():.2g}"
            )
            raise _our_limit(name, f"In PyTorch, {difference} from those of its own `generate`.")
        if choose(right, dict(decoding), history, is_first=not index) != token:
            raise _our_limit(
                name, f"Its own `generate` picks new token {index + 1} by other rules."
            )
        history.append(token)
    return trace


class GeneratingReference(Reference):
    """Has the model in f32, and loads it at its module's precision only if that is needed."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.dtype = source.model.dtype
        module = load_generator(source)
        self.own = OwnGenerate(module)
        self.steps = _steps(module, source)

    @cached_property
    def as_compiled(self) -> Steps:
        source = self._source
        if self.dtype == "f32":
            return self.steps
        return _steps(load_generator(source, self.dtype), source)


class GeneratorExport:
    """A model's steps as they are to be compiled, and the rules of generating with them."""

    module: TensorsOnly
    decoding: Decoding
    _steps: Steps

    def __init__(self, source: Source) -> None:
        self._source = source
        assert source.model.generator
        self.is_for_a_cpu = source.model.generator.is_for_a_cpu
        try:
            self._load_and_check()
        except UnsupportedError:
            if not self.is_for_a_cpu:
                raise
            self.is_for_a_cpu = False  # Its code may read the weights of its layers.
            self._load_and_check()
        if source.model.dtype != "f32":
            del self.module, self._steps  # Their memory is needed.
            self.module = load_generator(source, source.model.dtype)
            self._steps = self._steps_as_compiled(_steps(self.module, source))
        self.decoding = self.decoding.replace(buffers=self._steps.buffers)

    @cached_property
    def programs(self) -> dict[str, Any]:
        return {name: self.export(name) for name in self._steps.inputs}

    def export(self, function: str, *, in_place: bool = True) -> Any:
        with _as_our_limit(type(self.module.model).__name__):
            program = self._steps.export(function, in_place=in_place)
        require_stored_weights(self.module, program)
        return widen_inside(program)

    def functions(self) -> list[Function]:
        functions = []
        for name, program in self.programs.items():
            types = self._steps.inputs[name] | self._steps.buffers
            inputs = tuple(Argument(name=each, type=type) for each, type in types.items())
            outputs = (o.replace(name="logits", is_deep=True) for o in function_of(program).outputs)
            functions.append(Function(name=name, inputs=inputs, outputs=tuple(outputs)))
        return functions

    def _load_and_check(self) -> None:
        shape = self._source.model.generator
        assert shape
        self.module = load_generator(self._source)
        own = OwnGenerate(self.module)
        self.warnings = [*self.module.warnings, *own.warnings]
        steps = _steps(self.module, self._source)
        array = _trial_prompt(steps, shape)
        run = own.run(array, min(_TRIAL_TOKENS, steps.cache_length - 1))
        is_text = shape.source and shape.source.dtype.is_exact
        self.decoding = Decoding(
            cache_length=steps.cache_length,
            chunk=steps.chunk,
            source_length=shape.source.count if shape.source and is_text else 0,
            buffers=steps.buffers,
            **own.rules(run.lead),
        )
        self._steps = self._steps_as_compiled(steps)
        checked_trace(self._steps, self.decoding, array, run)

    def _steps_as_compiled(self, steps: Steps) -> Steps:
        if self.is_for_a_cpu:
            tile_weights(steps.model)
            group_attention(steps.model)
        return steps


def _steps(module: TensorsOnly, source: Source) -> Steps:
    assert source.model.generator
    with _as_our_limit(type(module.model).__name__):
        return steps_of(module, source.model.generator)


def _trial_prompt(steps: Steps, shape: GeneratorShape) -> Array:
    """Make up a prompt that is longer than a chunk, and than any window that fits the cache."""
    random = np.random.RandomState(0)
    if shape.source and not shape.source.dtype.is_exact:
        return random.uniform(-1, 1, shape.source.static_shape).astype(np.float32)
    config = steps.model.config.get_text_config()
    settings = config.to_dict().items()
    windows = [size for key, size in settings if "window" in key and type(size) is int]
    longest = max(steps.chunk, *(size for size in windows if size < steps.cache_length), 0)
    room = shape.source.count - 1 if shape.source else steps.cache_length - _TRIAL_TOKENS
    length = max(1, min(longest + _PAST_THE_WINDOW, room))
    return random.randint(config.vocab_size // 8, config.vocab_size // 2 + 1, length, np.int64)


@contextmanager
def _as_our_limit(name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RefusedError):
        raise
    except Exception as error:
        said = str(error).strip().partition("\n")[0]
        raise _our_limit(name, f"It raises {type(error).__name__}: {said}") from error


def _our_limit(name: str, why: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} cannot generate with ireefleet's cache of a fixed length. That is our limit, and "
        f"says nothing about IREE. To check a single pass, use --text in place of --prompt.\n{why}",
        cause="it does not work with a cache of a fixed length",
    )

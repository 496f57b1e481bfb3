"""Generate text with a loaded module. Its cache stays on the device, and only logits come back."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from iree._runtime_libs import _runtime as rt

from ireefleet_workers.runner.decoding import Rules, new_tokens
from ireefleet_workers.runner.execute import LoadedModule
from ireefleet_workers.runner.sampling import TokenSampler, timed_tokens
from ireefleet_workers.runner.wire import Buffer, Header

_ELEMENTS = {"i": int(rt.HalElementType.INT_64), "f": int(rt.HalElementType.FLOAT_32)}


class ModuleSteps:
    """Calls a module's functions on buffers of its own, which start as zeros."""

    def __init__(self, loaded: LoadedModule, rules: Rules) -> None:
        self._loaded = loaded
        self._rules = rules
        self._buffers = [loaded.put(each, bytes(each["bytes"])) for each in rules["buffers"]]
        self.seconds_in_the_module = 0.0

    def __call__(self, function: str, *arrays: Any) -> Any:
        loaded = self._loaded
        inputs = [
            loaded.put({"shape": each.shape, "element": _ELEMENTS[each.dtype.kind]}, each.tobytes())
            for each in arrays
        ]
        call = loaded.call_of(function, [*inputs, *self._buffers])
        began = time.perf_counter()
        results = loaded.invoke(call)
        self.seconds_in_the_module += time.perf_counter() - began
        _, data = loaded.read(results)
        return np.frombuffer(data[0], np.float32) if data else None

    def generate(self, prompt: Any, most: int, fed: Sequence[int] = ()) -> Iterator[int]:
        return new_tokens(self, self._rules, prompt, most, fed)


def generate(request: Header, buffers: list[bytearray]) -> tuple[Header, list[Buffer]]:
    """Reply with the tokens of a free run, and with those chosen when fed the reference's."""
    asked, prompt = request["prompt"], _prompt_of(request, buffers)
    loaded = LoadedModule(request, [])
    tokens = choices = list(ModuleSteps(loaded, asked["rules"]).generate(prompt, asked["most"]))
    if tokens != asked["reference_tokens"]:
        fed = [*asked["lead"], *asked["reference_tokens"]]
        choices = list(ModuleSteps(loaded, asked["rules"]).generate(prompt, asked["most"], fed))
    return {"tokens": tokens, "choices": choices}, []


def token_sampler(request: Header, buffers: list[bytearray]) -> tuple[TokenSampler, float]:
    """Load a module for timing. Also gives the seconds that our loop adds to a token."""
    asked, prompt = request["prompt"], _prompt_of(request, buffers)
    endless = asked["rules"] | {"end_tokens": []}
    steps = ModuleSteps(LoadedModule(request, []), endless)
    count = timed_tokens(asked["most"])
    sampler = TokenSampler(lambda: (time.perf_counter() for _ in steps.generate(prompt, count)))
    outside = [
        time.perf_counter() - steps.seconds_in_the_module for _ in steps.generate(prompt, count)
    ]
    return sampler, float(np.median(np.diff(outside)))


def _prompt_of(request: Header, buffers: list[bytearray]) -> Any:
    return np.frombuffer(buffers[0], request["prompt"]["dtype"]).reshape(request["prompt"]["shape"])

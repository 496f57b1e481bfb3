"""Plants the fault that a model's config names under `planted` in its export, and only there.

So the reference and the check against `generate` stay right, as when the compiler is at fault.
"""

import importlib.machinery
import sys
from unittest import mock

STEPS = "ireefleet_workers.frontends.hf.steps"


def plant(steps):
    export, with_rows, advance = steps.Steps.export, steps.with_rows, steps.Steps._advance

    def one_off(buffer, rows, start):
        return with_rows(buffer, rows, start + 1)

    def stale(buffer, rows, start):
        """`decode` writes back what was there."""
        return with_rows(buffer, rows if rows.shape[1] > 1 else buffer[:, -1:], start)

    def blind_to_earlier_chunks(self, tokens, start, last, buffers, **more):
        def hide(_, args, kwargs):
            if tokens.shape[1] > 1:
                is_own = steps.torch.arange(self.cache_length) >= start
                kwargs["attention_mask"] = kwargs["attention_mask"] * is_own
            return args, kwargs

        with self.model.register_forward_pre_hook(hide, with_kwargs=True):
            return advance(self, tokens, start, last, buffers, **more)

    faults = {
        "one-off": lambda: mock.patch.object(steps, "with_rows", one_off),
        "stale": lambda: mock.patch.object(steps, "with_rows", stale),
        "mask": lambda: mock.patch.object(steps.Steps, "_advance", blind_to_earlier_chunks),
    }

    def faulty_export(self, *args, **kwargs):
        with faults[self.model.config.planted]():
            return export(self, *args, **kwargs)

    steps.Steps.export = faulty_export


class PlantingFinder:
    def find_spec(self, name, path, target=None):
        if name != STEPS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), plant(module))
        return spec


sys.meta_path.insert(0, PlantingFinder())

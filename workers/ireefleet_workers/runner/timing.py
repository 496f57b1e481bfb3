"""A runner that is timed: it loads one module, and then gives a sample whenever it is asked."""

import os
import time
from pathlib import Path

from iree._runtime_libs import _runtime as rt

from ireefleet_workers.runner.execute import LoadedModule
from ireefleet_workers.runner.sampling import Sampler, one_by_one
from ireefleet_workers.runner.wire import Buffer, Header

_STREAM_SECONDS = 0.02


class BenchmarkServer:
    def prepare(self, request: Header, buffers: list[bytearray]) -> tuple[Header, list[Buffer]]:
        """Only for a runner that has opened no device, since the threads are fixed then."""
        rt.parse_flags(f"--task_topology_max_group_count={request['threads']}")
        os.environ["LP_NUM_THREADS"] = str(request["threads"])
        loaded = LoadedModule(request, buffers, streamed=request["streamed"])
        if request["streamed"]:
            self._sampler = Sampler(
                lambda n: loaded.stream(loaded.calls * n), request["warm_up"], _STREAM_SECONDS
            )
        else:
            self._sampler = Sampler(
                one_by_one(lambda: [*map(loaded.invoke, loaded.calls)]), request["warm_up"]
            )
        nothing = loaded.calls[0]._replace(
            function=loaded.hal.lookup_function("devices.count"),
            arguments=rt.VmVariantList(0),
            takes_fences=False,
        )
        idle = Sampler(
            one_by_one(lambda: [*map(loaded.invoke, [nothing] * len(loaded.calls))]), 0.002
        )
        names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        workers = sum(name.startswith(("iree-worker", "llvmpipe")) for name in set(names))
        figures = {
            "estimate": self._sampler.estimate,
            "overhead": idle.estimate,
            "threads": workers or 1,
        }
        return figures | {"cpu": time.process_time()}, []

    def sample(self, request: Header, _: list[bytearray]) -> tuple[Header, list[Buffer]]:
        return {"sample": self._sampler.sample(request["seconds"]), "cpu": time.process_time()}, []

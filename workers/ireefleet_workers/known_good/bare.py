"""Check each device of this machine with the known-good suite. Needs numpy and IREE's runtime.

This is the program of the bundle that `ireefleet devices bundle` writes. Each driver is asked in
a process of its own, so one that hangs or crashes costs only its line of the report.
"""

import json
import os
import signal
import socket
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from ireefleet_workers.runner import wire

_PATIENCE = 60


def main() -> None:
    with zipfile.ZipFile(sys.argv[0]) as bundle, tempfile.TemporaryDirectory() as folder:
        manifest = json.loads(bundle.read("manifest.json"))
        _require_runtime(manifest["toolchain"])
        bundle.extractall(folder)
        lines = [
            line
            for driver, modules in manifest["modules"].items()
            for line in _check(driver, modules, Path(folder))
        ]
    for verdict, text in lines:
        print(f"{verdict:8}{text}")
    verdicts = {verdict for verdict, _ in lines}
    sys.exit("FAILED" in verdicts or "passed" not in verdicts)


def _require_runtime(version: str) -> None:
    found = {
        d.name: d.version
        for n in ("numpy", "iree-base-runtime")
        for d in metadata.distributions(name=n)
    }
    if len(found) < 2 or version not in found.values():
        sys.exit(f"This bundle needs: pip install numpy iree-base-runtime=={version}")


def _check(driver: str, modules: dict[str, str], folder: Path) -> Iterator[tuple[str, str]]:
    from ireefleet_workers.known_good.cases import fault_in, suite_calls

    listing, _ = _ask({"op": "devices", "driver": driver})
    if not listing.get("devices"):
        yield "absent", f"{driver}: {listing.get('error', 'no device').splitlines()[0]}"
    for device in listing.get("devices", ()):
        uri = f"{driver}://{device['path']}"
        name = f"{uri} ({device['facts'].get('name') or device['name']})"
        arch = device["facts"].get("gpu-arch-name", "").partition(":")[0] or os.uname().machine
        if not (module := modules.get(arch) or modules.get("any")):
            yield "skipped", f"{name}: the bundle has no module for {arch}"
            continue
        calls, inputs = suite_calls()
        loading = {"device": uri, "module": str(folder / module), "parameters": []}
        reply, outputs = _ask({"op": "run", "calls": calls, **loading}, inputs)
        fault = reply.get("error") or fault_in(outputs)
        yield ("FAILED", f"{name}: {fault}") if fault else ("passed", name)


def _ask(
    request: wire.Header, buffers: Sequence[wire.Buffer] = ()
) -> tuple[wire.Header, list[bytearray]]:
    ours, theirs = socket.socketpair()
    if not (pid := os.fork()):
        try:
            from ireefleet_workers.runner.handlers import serve

            ours.close()
            serve(theirs)
        finally:
            os._exit(1)
    theirs.close()
    ours.settimeout(_PATIENCE)
    try:
        wire.send(ours, request, buffers)
        return wire.receive(ours)
    except TimeoutError:
        return {"error": f"no answer within {_PATIENCE} s"}, []
    except (EOFError, OSError):
        return {"error": "the process died"}, []
    finally:
        ours.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)

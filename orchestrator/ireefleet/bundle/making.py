"""Write a bundle that carries a job, once the fleet has done all of it that needs no device."""

import json
import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from importlib import resources
from pathlib import Path
from typing import IO, Protocol

from ireefleet.base.saving import ARCHIVE_COMMENT
from ireefleet.base.settings import Settings
from ireefleet.bundle import launcher, packages
from ireefleet.bundle.contents import HOME, KNOWN_GOOD, MANIFEST, Manifest, skipping
from ireefleet.bundle.known_good import compile_suite
from ireefleet.store import Store
from ireefleet.store.database import in_batches
from ireefleet.store.seeding import add_to_cache
from ireefleet_jobs.base.errors import RequestError, UnavailableError
from ireefleet_jobs.base.outcomes import NO_VERDICT, Outcome
from ireefleet_jobs.base.value import Digest, digest_of_file
from ireefleet_jobs.devices.inventory import CodeTarget, toolchain_software
from ireefleet_jobs.planning.matching import PROBED_FACTS
from ireefleet_jobs.protocol.records import JobRecord, TaskRecord
from ireefleet_jobs.protocol.requests import CompilerRequest
from ireefleet_jobs.protocol.steps.compile import Compiled
from ireefleet_jobs.protocol.steps.importing import Imported
from ireefleet_jobs.protocol.steps.reference import Referenced
from ireefleet_jobs.protocol.tasks import key_of
from ireefleet_jobs.resolve.job import Bundling, Job
from ireefleet_jobs.results.report import Report
from ireefleet_jobs.tensors.sources import StoredTensor
from ireefleet_workers.base.software import installed_toolchain, own_build

_OF_A_DEVICE = PROBED_FACTS - {"node"}
_BUNDLED = "bundled"
"""The fingerprint of all software in a bundle, whichever of the fleet's nodes did the work."""


class NothingCompiledError(RequestError):
    """The job has nothing to run, so there is no bundle to write."""


class PreparedWork(Protocol):
    """The fleet that did the first half of the job."""

    def job_record(self, job_id: str) -> JobRecord: ...
    def chunks(self, digest: Digest) -> Iterator[bytes]: ...


def write_job_bundle(
    file: IO[bytes],
    prepared: Report,
    fleet: PreparedWork,
    pythons: Sequence[str],
    *,
    only_compiled: bool,
) -> None:
    _require_verdicts(prepared)
    record = fleet.job_record(prepared.job)
    if record.build != own_build():
        raise RequestError(
            f"The server has ireefleet {record.build}, and this machine {own_build()}. To make a "
            "bundle, install the same on both."
        )
    job, works = _second_half(record.definition), [_as_bundled(each) for each in record.works]
    if any(target.toolchain != installed_toolchain().version for target in job.targets):
        raise RequestError(
            f"The fleet has IREE {job.targets[0].toolchain}, and the bundle would get this "
            f"machine's runtime, {installed_toolchain().version}. Install the fleet's release here."
        )
    if only_compiled:
        job = skipping(job, _pairs_without_a_module(prepared))
    software = [toolchain_software(job.targets[0].toolchain)]
    software += [program.model.frontend for program in job.programs]
    codes = list(_codes(works))
    manifest = Manifest(
        job=job,
        software=dict.fromkeys(software, _BUNDLED),
        cpu_features=frozenset(f for code in codes if code.kind == "cpu" for f in code.features),
    )
    with tempfile.TemporaryDirectory(prefix="ireefleet-") as scratch:
        data = Path(scratch, "data")
        _write_store(data / HOME, job, works, fleet)
        _write_known_good(data / KNOWN_GOOD, job, codes)
        (data / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
        folders = {launcher.ANY_PYTHON: data}
        _write_files(data / "site", packages.for_any_python())
        for version in pythons:
            folders[version] = Path(scratch, version)
            members = packages.for_one_python(version, Path(scratch, "wheels"))
            _write_files(folders[version] / "site", members)
        _write_archive(file, folders)


def _require_verdicts(prepared: Report) -> None:
    """The fleet's own trouble must not travel as if it were the program's."""
    if lacking := next((r for r in prepared.results if r.outcome in NO_VERDICT), None):
        raise UnavailableError(
            f"No bundle was written, since {lacking.label} is {lacking.outcome}: {lacking.message}"
        )
    if not any(result.outcome == Outcome.COMPILED for result in prepared.results):
        raise NothingCompiledError(
            f"No bundle was written, since nothing compiled. See `ireefleet show {prepared.job}`."
        )


def _second_half(job: Job) -> Job:
    """Without what ties it to the fleet: its labels, its nodes, and paths of this machine."""
    targets = (
        target.replace(compile_on={}, on={k: v for k, v in target.on.items() if k in _OF_A_DEVICE})
        for target in job.targets
    )
    programs = (
        program.replace(path="", settings=program.settings | {"cache": True})
        for program in job.programs
    )
    return job.replace(
        name=job.name.removesuffix(" (bundle)"),
        bundling=Bundling.RUNNING,
        targets=tuple(targets),
        programs=tuple(programs),
    )


def _as_bundled(work: TaskRecord) -> TaskRecord:
    request = work.request.replace(software=dict.fromkeys(work.request.software, _BUNDLED))
    if isinstance(request, CompilerRequest):
        request = request.replace(on=())
    return TaskRecord(request, work.answer)


def _pairs_without_a_module(prepared: Report) -> set[tuple[str, str]]:
    pairs = {(result.program, result.target) for result in prepared.results}
    return pairs - {(r.program, r.target) for r in prepared.results if r.artifact}


def _codes(works: Iterable[TaskRecord]) -> Iterator[CodeTarget]:
    for work in works:
        if isinstance(work.answer, Compiled | Imported):
            yield from work.answer.code


def _needed_to_run(job: Job, works: Iterable[TaskRecord]) -> Iterator[Digest]:
    """Modules, weights and tensors. Sources stay behind."""
    for program in job.programs:
        yield from (each.digest for each in program.parameters)
        calls = (call for case in program.cases for call in case.calls)
        for given in (each or () for call in calls for each in (call.inputs, call.expect)):
            tensors = given.values() if isinstance(given, dict) else given
            yield from (tensor.digest for tensor in tensors if isinstance(tensor, StoredTensor))
        if program.model.frontend == "vmfb":
            yield program.model.main_digest
    for work in works:
        match work.answer:
            case Compiled(digest=digest):
                yield digest
            case Imported(parameters=parameters):
                yield from (each.digest for each in parameters)
            case Referenced(outputs=outputs):
                yield from (tensor.digest for call in outputs for tensor in call)


def _write_store(home: Path, job: Job, works: Sequence[TaskRecord], fleet: PreparedWork) -> None:
    with closing(Store.open(Settings(home))) as store:
        add_to_cache(store.database, {key_of(work.request, own_build()): work for work in works})
        for batch in in_batches(sorted(set(_needed_to_run(job, works)) - {""})):
            store.artifacts.commit([store.artifacts.stage(fleet.chunks(d)) for d in batch])
    for path in home.glob("fleet.db?*"):  # Its lock and its reserve of space.
        path.unlink()


def _write_known_good(folder: Path, job: Job, codes: Sequence[CodeTarget]) -> None:
    """One module serves all devices of a kind, except AMD's, which need their very own."""
    kinds = {program.compile_target_for(target).backend.kind for _, program, target in job.pairs()}
    kinds |= {code.kind for code in codes}
    wanted: dict[str, tuple[str, str | None]] = {kind: (kind, None) for kind in kinds - {"rocm"}}
    wanted |= {f"rocm:{c.arch}": ("rocm", c.arch) for c in codes if c.kind == "rocm"}
    wanted["cpu"] = ("cpu", os.uname().machine)
    _write_files(folder, ((name, compile_suite(*target)) for name, target in wanted.items()))


def _write_files(folder: Path, members: Iterable[packages.Member]) -> None:
    for name, content in members:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _write_archive(file: IO[bytes], folders: dict[str, Path]) -> None:
    index: dict[str, dict[str, str]] = {name: {} for name in folders}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = ARCHIVE_COMMENT
        archive.writestr("__main__.py", (resources.files(__package__) / "launcher.py").read_bytes())
        written = set()
        for name, folder in folders.items():
            for each in (each for each in sorted(folder.rglob("*")) if each.is_file()):
                with each.open("rb") as content:
                    member = f"files/{digest_of_file(content)[-24:]}"
                index[name][str(each.relative_to(folder))] = member
                if member not in written:
                    written.add(member)
                    archive.write(each, member)
        archive.writestr(
            launcher.INDEX, json.dumps({"machine": os.uname().machine, "files": index})
        )

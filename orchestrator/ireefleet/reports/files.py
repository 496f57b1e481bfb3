"""A report's artifacts under file names. No name leaves its folder or takes another's."""

import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any

from ireefleet.base.saving import ARCHIVE_COMMENT
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.results.report import Report, Result

Member = tuple[str, Iterable[bytes]]
"""A file's name and content."""
Reader = Callable[[Digest], Iterable[bytes]]


def zipped(members: Iterable[Member]) -> Iterator[bytes]:
    """A zip as it is made, so that no file is ever held whole."""
    made: list[bytes] = []

    def write(data: bytes) -> int:
        made.append(bytes(data))
        return len(data)

    pipe: Any = SimpleNamespace(write=write, flush=lambda: None)
    with zipfile.ZipFile(pipe, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.comment = ARCHIVE_COMMENT
        for name, chunks in members:
            with archive.open(name, "w", force_zip64=True) as member:
                for chunk in chunks:
                    member.write(chunk)
                    while made:
                        yield made.pop(0)
            mode = 0o100755 if name.endswith(".sh") else 0o100644
            archive.getinfo(name).external_attr = mode << 16
    yield from made


def job_files(report: Report, read: Reader) -> Iterator[Member]:
    yield "report.json", [report.model_dump_json(indent=2).encode()]
    yield from ((name, read(digest)) for name, digest in everything(report).items())


def products(report: Report) -> dict[str, Digest]:
    """What `--out` writes: modules or imported MLIR, weights, kept IR, and a workflow's files."""
    concluded = report.conclusion.files if report.conclusion else {}
    named = [("/".join(map(file_name, name.split("/"))), d) for name, d in concluded.items()]
    named += (each for result in report.results for each in _products(result))
    return _without_clashes(named)


def everything(report: Report) -> dict[str, Digest]:
    """The products, and the outputs that were kept."""
    outputs = (
        (
            f"outputs/{file_name(r.program, r.target, r.case, str(i), output.type)}.bin",
            output.artifact,
        )
        for r in report.results
        for i, output in enumerate(r.outputs)
    )
    return _without_clashes([*products(report).items(), *outputs])


def _products(result: Result) -> Iterator[tuple[str, Digest]]:
    stem = file_name(result.program, result.target, result.variant)
    if result.artifact and result.outcome == "imported":
        yield f"{file_name(result.program, result.variant)}.mlir", result.artifact
    elif result.artifact:
        yield f"{stem}.vmfb", result.artifact
    for name, digest in result.files.items():
        if name.startswith("parameters/"):  # One for all the targets.
            yield file_name(result.program, name.removeprefix("parameters/")), digest
        else:
            yield "/".join([f"{stem}.ir", *map(file_name, name.split("/"))]), digest


def file_name(*parts: str | None) -> str:
    name = re.sub(r"[/\\]|^\.", "_", ".".join(filter(None, parts)))
    return name.encode()[:200].decode(errors="ignore")


def _without_clashes(named: Iterable[tuple[str, Digest]]) -> dict[str, Digest]:
    files: dict[str, Digest] = {}
    for name, digest in named:
        if files.setdefault(name, digest) != digest:
            path = PurePosixPath(name)
            files[str(path.with_stem(f"{path.stem}.{digest[7:15]}"))] = digest
    return files

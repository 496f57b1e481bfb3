"""Make a spec stand alone: find each file that it names, and put what lives in memory on disk."""

import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from ireefleet.submission.companions import companions_of, with_data_sets
from ireefleet.submission.downloads import Download, Downloader, DownloadError
from ireefleet.submission.hub import HubSource, weights_among
from ireefleet.submission.live_models import save_live_model
from ireefleet_jobs.base.errors import at, forgiving, suggest
from ireefleet_jobs.base.value import Digest, digest_of_file
from ireefleet_jobs.iree.flags import split_flags, with_file
from ireefleet_jobs.resolve.context import Uploads
from ireefleet_jobs.resolve.job import InputTypes
from ireefleet_jobs.resolve.programs import input_types_of, resolve_calls, stated_input_types
from ireefleet_jobs.spec.frontends import (
    HUB_CONFIG,
    HUB_PREFIX,
    SAVED_MODEL,
    is_mlir_text,
    split_source,
)
from ireefleet_jobs.spec.job_spec import Call, Case, JobSpec, Program, Reference, Target
from ireefleet_jobs.spec.jobfile import read_text
from ireefleet_jobs.spec.tensors import Formula, Random
from ireefleet_jobs.tensors.spelling import FileReference
from ireefleet_jobs.tensors.types import TensorType, raw_bytes

C = TypeVar("C", bound=Call)
R = TypeVar("R", Program, Case)

_OF_A_SAVED_MODEL = (SAVED_MODEL, "fingerprint.pb", "variables", "assets")


@dataclass
class FilePacker:
    """Finds and hashes the files that a spec names, so that those can be uploaded."""

    scratch: Path
    """For what has no file yet. It must last until the files are uploaded."""
    files: dict[str, Digest] = field(default_factory=dict)
    paths: dict[Digest, str] = field(default_factory=dict)
    _base: Path = Path()
    _downloader: Downloader = field(default_factory=Downloader)

    def open(self, digest: Digest) -> IO[bytes]:
        return open(self.paths[digest], "rb")

    def pack(self, spec: JobSpec, base: Path) -> JobSpec:
        """The spec with each path, relative to `base`, replaced by its key in `files`."""
        self._base = base
        targets, programs = [], []
        for index, target in enumerate(spec.target):
            with at("target", index):
                flags = self._flags(target.flags)
                with at("sweep"):
                    sweep = tuple(tuple(map(self._with_files_added, axis)) for axis in target.sweep)
                targets.append(target.replace(flags=flags, **{"sweep": sweep} if sweep else {}))
        for index, program in enumerate(spec.program):
            with at("program", index):
                programs.append(self._program(program, _runs(program, spec)))
        return spec.replace(target=tuple(targets), program=tuple(programs))

    def input_types(self, program: Program, base: Path) -> tuple[InputTypes, ...]:
        """What a model that is traced would be traced for. Its cases' files are not taken in."""
        if not _may_be_traced(program.source, base):
            return ()
        reader = FilePacker(self.scratch, _base=base)
        cases = []
        for case in program.case:
            calls = tuple(call.replace(expect=None) for call in case.calls)
            only_inputs = case.replace(expect=None, reference=None, calls=calls)
            cases.append(reader._case(only_inputs, keep_going=True, runs=False))
        return reader._types_passed(program.replace(case=tuple(cases)))

    def _types_passed(self, program: Program) -> tuple[InputTypes, ...]:
        uploads = Uploads(self.files, self.open)
        calls = (call for case in program.case for call in resolve_calls(uploads, case))
        return input_types_of(calls, stated_input_types(program))

    def _program(self, program: Program, runs: bool) -> Program:
        if isinstance(program.source, str) and not is_mlir_text(program.source):
            with at("source"):
                program = with_data_sets(program, Path(locate(program.source, self._base)))
        cases = []
        for index, case in enumerate(program.case):
            with at("case", index):
                cases.append(self._case(case, program.keep_going, runs))
        program = program.replace(case=tuple(cases))
        with forgiving(program.keep_going) as problems:
            if not program.problem:
                program = self._with_files(program)
        if problems:
            program = program.replace(problem=problems[0])
        return program.replace(flags=self._flags(program.flags))

    def _with_files(self, program: Program) -> Program:
        with at("source"):
            if isinstance(program.source, str) and program.source.startswith(HUB_PREFIX):
                program = self._fetched(program)
            path, symbol = split_source(self._source_path(program))
            path = self._add_source(path)
        with at("files"):
            files = [self.add(each) for each in program.files]
            files += [self.add(str(each)) for each in companions_of(Path(path), symbol)]
        with at("parameters"):
            parameters = {s: tuple(map(self.add, paths)) for s, paths in program.parameters.items()}
        source = f"{path}:{symbol}" if symbol else path
        for reference in (program.reference, *(case.reference for case in program.case)):
            if reference and reference.function:
                script, function = split_source(reference.function)
                needed = companions_of(Path(locate(script, self._base)), function)
                files += [self.add(str(each)) for each in needed]
        program = program.replace(source=source, files=tuple(files), parameters=parameters)
        return self._with_reference(program)

    def _with_reference(self, owner: R) -> R:
        if not owner.reference or not owner.reference.function:
            return owner
        with at("reference"):
            path, symbol = split_source(owner.reference.function)
            function = f"{self.add(path)}:{symbol}" if symbol else self.add(path)
        return owner.replace(reference=Reference(function=function))

    def _fetched(self, program: Program) -> Program:
        """Fetch a hub's model, as a folder of links to its own files in the cache."""
        wanted = HubSource.parse(program.source)
        wanted.require_only_data(program.frontend)
        paths, origin = wanted.fetch()
        folder = self._new_folder() / wanted.repository.rpartition("/")[2]
        folder.mkdir()
        for path in paths:
            (folder / path.name).symlink_to(path)
        source = folder / paths[0].name if wanted.file else folder
        return program.replace(source=str(source), name=program.name or wanted.name, origin=origin)

    def _add_source(self, written: str) -> str:
        """Take in a source. Of a model's folder, only the model's own files are sent.

        The folder may also hold the model in other formats, a repository's history, or notes.
        """
        folder = locate(written, self._base)
        members = _files_of_model_in(folder)
        if not members:
            return self.add(written)
        for name in members:
            self.add(f"{folder}/{name}")
        return folder

    def _source_path(self, program: Program) -> str:
        source = program.source
        if isinstance(source, str) and not is_mlir_text(source):
            return source
        folder = self._new_folder()
        if isinstance(source, str):
            (folder / "module.mlir").write_text(source, encoding="utf-8")
            return str(folder / "module.mlir")
        return str(save_live_model(source, folder, lambda: self._types_passed(program)))

    def _flags(self, flags: Sequence[str]) -> tuple[str, ...]:
        packed: list[str] = []
        for index, flag in enumerate(flags):
            with at("flags", index):
                packed += self._with_files_added([flag])
        return tuple(packed)

    def _with_files_added(self, flags: Sequence[str]) -> tuple[str, ...]:
        return tuple(with_file(each, self.add) for each in flags_from(flags, self._base))

    def _case(self, case: Case, keep_going: bool, runs: bool) -> Case:
        if isinstance(case.expect, tuple) and any(
            isinstance(each, Download) for each in case.expect
        ):
            case = self._with_downloads(case) if runs else case.replace(expect=None)
        with forgiving(keep_going) as problems:
            calls = []
            for index, call in enumerate(case.calls):
                with at("calls", index):
                    calls.append(self._call(call))
            return self._with_reference(self._call(case).replace(calls=tuple(calls)))
        return case.replace(inputs=None, expect=None, calls=(), reference=None, problem=problems[0])

    def _with_downloads(self, case: Case) -> Case:
        fetch = self._downloader.fetch
        try:
            expect = [
                f"@{fetch(each)}" if isinstance(each, Download) else each for each in case.expect
            ]
        except DownloadError as error:
            return case.replace(expect=None, reference_problem=str(error))
        return case.replace(expect=tuple(expect))

    def _call(self, call: C) -> C:
        packed = {}
        for side, given in (("inputs", call.inputs), ("expect", call.expect)):
            if given is None:
                continue
            tensors = {}
            for key, value in given.items() if isinstance(given, dict) else enumerate(given):
                with at(side, key):
                    tensors[key] = self._tensor(value)
            packed[side] = tensors if isinstance(given, dict) else tuple(tensors.values())
        return call.replace(**packed)

    def _tensor(self, value: Any) -> str | Random | Formula:
        if isinstance(value, Random | Formula):
            return value
        if not isinstance(value, str):
            array, path = np.asarray(value), self._new_folder() / "array"
            if (type := TensorType.of(array)).dtype.is_native:
                np.save(path, array)
                value = f"@{path}.npy"
            else:
                path.write_bytes(raw_bytes(array))
                value = f"{type}=@{path}"
        reference = FileReference.parse(value)
        return str(reference.at(self.add(reference.path))) if reference else str(value)

    def add(self, written: str) -> str:
        """Take in a file or a folder, and give its key."""
        path = locate(written, self._base)
        if "\\" in written and not os.path.exists(path):
            return self.add(written.replace("\\", "/"))
        try:
            if os.path.isfile(path):
                self._hash(path)
            elif os.path.isdir(path) and written:
                for file in filter(Path.is_file, sorted(Path(path).rglob("*"))):
                    self._hash(str(file))
            else:
                parent = Path(path).parent
                advice = suggest(Path(path).name, os.listdir(parent) if parent.is_dir() else [])
                advice = advice if advice.startswith("Did") else f"Check the path: it means {path}."
                raise ValueError(f"{written!r} does not exist. {advice}")
        except OSError as error:
            raise ValueError(f"{written!r} cannot be read: {error.strerror}.") from None
        return path

    def _hash(self, path: str) -> None:
        if path not in self.files:
            with open(path, "rb", buffering=0) as file:
                self.files[path] = digest_of_file(file)
            self.paths[self.files[path]] = path

    def _new_folder(self) -> Path:
        folder = self.scratch / uuid.uuid4().hex
        folder.mkdir()
        return folder


def _files_of_model_in(folder: str) -> list[str]:
    """The entries that make up a Hugging Face model or a SavedModel, if the folder is one."""
    if os.path.isfile(f"{folder}/{HUB_CONFIG}") and (weights := weights_among(os.listdir(folder))):
        return [HUB_CONFIG, *weights]
    if os.path.isfile(f"{folder}/{SAVED_MODEL}"):
        return [name for name in _OF_A_SAVED_MODEL if os.path.exists(f"{folder}/{name}")]
    return []


def _may_be_traced(source: object, base: Path) -> bool:
    """Whether it is a live model, code, or a Hugging Face model, which take shapes from cases."""
    if not isinstance(source, str):
        return True
    if is_mlir_text(source):
        return False
    is_from_the_hub = source.startswith(HUB_PREFIX) or os.path.isfile(
        f"{locate(source, base)}/{HUB_CONFIG}"
    )
    return is_from_the_hub or bool(split_source(source)[1])


def _runs(program: Program, spec: JobSpec) -> bool:
    """Whether its cases will run on any target."""
    targets = (each for each in spec.target or (Target(),) if each.label not in program.skip)
    imports_only = spec.import_only if program.import_only is None else program.import_only
    return not imports_only and any(each.run for each in targets)


def locate(written: str, base: Path) -> str:
    """Make a path absolute without following links, which would lead away from its neighbours."""
    return os.path.abspath(os.path.join(base, os.path.expanduser(written)))


def flags_from(flags: Sequence[str], base: Path) -> list[str]:
    """Replace each `@FILE` by its flags, and make the paths of files that flags read absolute."""
    expanded = []
    for flag in flags:
        lines = (
            read_text(Path(locate(flag[1:], base))).splitlines() if flag.startswith("@") else [flag]
        )
        expanded += split_flags(line for line in lines if not line.lstrip().startswith("#"))
    return [with_file(flag, lambda path: locate(path, base)) for flag in expanded]

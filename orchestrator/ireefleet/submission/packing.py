"""Make a spec stand alone: find each file that it names, and put what lives in memory on disk."""

import os
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

from ireefleet.submission.companions import companions_of, expand_onnx_test
from ireefleet_jobs.base.errors import at, forgiving, suggest
from ireefleet_jobs.base.value import Digest, digest_of_file
from ireefleet_jobs.iree.flags import split_flags, with_file
from ireefleet_jobs.spec.frontends import is_mlir_text, split_source
from ireefleet_jobs.spec.job_spec import Call, Case, JobSpec, Program, Random
from ireefleet_jobs.spec.jobfile import read_text
from ireefleet_jobs.tensors.lazy import np
from ireefleet_jobs.tensors.spelling import FileReference
from ireefleet_jobs.tensors.types import TensorType, raw_bytes

C = TypeVar("C", bound=Call)


@dataclass
class FilePacker:
    scratch: Path
    """For what has no file yet. It must last until the files are uploaded."""
    files: dict[str, Digest] = field(default_factory=dict)
    paths: dict[Digest, str] = field(default_factory=dict)
    _base: Path = Path()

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
                programs.append(self._program(program))
        return spec.replace(target=tuple(targets), program=tuple(programs))

    def _program(self, program: Program) -> Program:
        with at("source"):
            if (folder := self._folder_of_onnx_test(program.source)) is not None:
                program = expand_onnx_test(program, folder)
            path, symbol = split_source(self._source_path(program.source))
        with forgiving(program.keep_going) as problems:
            if not program.problem:
                program = self._with_files(program, path, symbol)
        cases = []
        for index, case in enumerate(program.case):
            with at("case", index):
                cases.append(self._case(case, program.keep_going))
        if problems:
            program = program.replace(problem=problems[0])
        return program.replace(flags=self._flags(program.flags), case=tuple(cases))

    def _with_files(self, program: Program, path: str, symbol: str) -> Program:
        with at("source"):
            path = self.add(path)
        with at("files"):
            files = [self.add(each) for each in program.files]
            files += [self.add(str(each)) for each in companions_of(Path(path))]
        with at("parameters"):
            parameters = {s: tuple(map(self.add, paths)) for s, paths in program.parameters.items()}
        source = f"{path}:{symbol}" if symbol else path
        return program.replace(source=source, files=tuple(files), parameters=parameters)

    def _folder_of_onnx_test(self, source: object) -> Path | None:
        if isinstance(source, str) and os.path.isfile(f"{locate(source, self._base)}/model.onnx"):
            return Path(locate(source, self._base))
        return None

    def _source_path(self, source: Any) -> str:
        if isinstance(source, str) and not is_mlir_text(source):
            return source
        folder = self._new_folder()
        if isinstance(source, str):
            (folder / "module.mlir").write_text(source, encoding="utf-8")
            return str(folder / "module.mlir")
        # Whoever holds a live module has imported TensorFlow already.
        if (keras := sys.modules.get("keras")) and isinstance(source, keras.Model):
            source.export(str(folder / source.name), verbose=False)
            return str(folder / source.name)
        if (tf := sys.modules.get("tensorflow")) and isinstance(source, tf.Module):
            tf.saved_model.save(source, str(folder / type(source).__name__))
            return str(folder / type(source).__name__)
        raise ValueError(
            f"a source is a path, MLIR text, a tf.Module or a Keras model, not {source!r:.60}."
        )

    def _flags(self, flags: Sequence[str]) -> tuple[str, ...]:
        packed: list[str] = []
        for index, flag in enumerate(flags):
            with at("flags", index):
                packed += self._with_files_added([flag])
        return tuple(packed)

    def _with_files_added(self, flags: Sequence[str]) -> tuple[str, ...]:
        return tuple(with_file(each, self.add) for each in flags_from(flags, self._base))

    def _case(self, case: Case, keep_going: bool) -> Case:
        with forgiving(keep_going) as problems:
            calls = []
            for index, call in enumerate(case.calls):
                with at("calls", index):
                    calls.append(self._call(call))
            return self._call(case).replace(calls=tuple(calls))
        return case.replace(inputs=None, expect=None, calls=(), problem=problems[0])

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

    def _tensor(self, value: Any) -> str | Random:
        if isinstance(value, Random):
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
        (folder := self.scratch / uuid.uuid4().hex).mkdir()
        return folder


def locate(written: str, base: Path) -> str:
    """Without following links, which would lead away from a model's name and neighbours."""
    return os.path.abspath(os.path.join(base, os.path.expanduser(written)))


def flags_from(flags: Sequence[str], base: Path) -> list[str]:
    """With each `@FILE` replaced by its flags, and the files that flags read by full paths."""
    expanded = []
    for flag in flags:
        lines = (
            read_text(Path(locate(flag[1:], base))).splitlines() if flag.startswith("@") else [flag]
        )
        expanded += split_flags(line for line in lines if not line.lstrip().startswith("#"))
    return [with_file(flag, lambda path: locate(path, base)) for flag in expanded]

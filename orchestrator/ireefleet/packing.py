"""Make a spec stand alone: find each file that it names, and put what lives in memory on disk."""

import os
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from ireefleet.companions import companions_of, expand_onnx_test
from ireefleet_jobs.errors import at, suggest
from ireefleet_jobs.flags import split_flags, with_file
from ireefleet_jobs.resolve import is_mlir_text, split_source
from ireefleet_jobs.spec import Call, Case, JobSpec, Program, Random
from ireefleet_jobs.tensors.spelling import FileReference
from ireefleet_jobs.tensors.types import TensorType, raw_bytes
from ireefleet_jobs.text import decode_text
from ireefleet_jobs.value import Digest, digest_of_file

C = TypeVar("C", bound=Call)


@dataclass
class Packer:
    scratch: Path
    """For what has no file yet. It must last until the files are uploaded."""
    files: dict[str, Digest] = field(default_factory=dict)
    paths: dict[Digest, Path] = field(default_factory=dict)
    _base: Path = Path()

    def open(self, digest: Digest) -> IO[bytes]:
        return self.paths[digest].open("rb")

    def pack(self, spec: JobSpec, base: Path) -> JobSpec:
        """The spec with each path, relative to `base`, replaced by its key in `files`."""
        self._base = base
        targets, programs = [], []
        for index, target in enumerate(spec.target):
            with at("target", index):
                targets.append(target.replace(flags=self._flags(target.flags)))
        for index, program in enumerate(spec.program):
            with at("program", index):
                programs.append(self._program(program))
        return spec.replace(target=tuple(targets), program=tuple(programs))

    def _program(self, program: Program) -> Program:
        with at("source"):
            if (folder := self._folder_of_onnx_test(program.source)) is not None:
                program = expand_onnx_test(program, folder)
            path, symbol = split_source(self._source_path(program.source))
            path = self._add(path)
        with at("files"):
            files = [self._add(each) for each in program.files]
            files += [self._add(str(each)) for each in companions_of(Path(path))]
        with at("parameters"):
            parameters = {
                s: tuple(map(self._add, paths)) for s, paths in program.parameters.items()
            }
        cases = []
        for index, case in enumerate(program.case):
            with at("case", index):
                cases.append(self._case(case))
        return program.replace(
            source=f"{path}:{symbol}" if symbol else path,
            flags=self._flags(program.flags),
            files=tuple(files),
            parameters=parameters,
            case=tuple(cases),
        )

    def _folder_of_onnx_test(self, source: object) -> Path | None:
        if isinstance(source, str) and os.path.isfile(self._locate(source) / "model.onnx"):  # noqa: PTH113
            return self._locate(source)
        return None

    def _locate(self, written: str) -> Path:
        """Without following links, which would lead away from a model's name and neighbours."""
        return Path(os.path.normpath(self._base.absolute() / os.path.expanduser(written)))  # noqa: PTH111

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
                given = [flag]
                if flag.startswith("@"):
                    lines = decode_text(Path(self._add(flag[1:])).read_bytes()).splitlines()
                    given = split_flags(line for line in lines if not line.lstrip().startswith("#"))
                packed += [with_file(each, self._add) for each in given]
        return tuple(packed)

    def _case(self, case: Case) -> Case:
        calls = []
        for index, call in enumerate(case.calls):
            with at("calls", index):
                calls.append(self._call(call))
        return self._call(case).replace(calls=tuple(calls))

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
        return str(replace(reference, path=self._add(reference.path))) if reference else str(value)

    def _add(self, written: str) -> str:
        """Take in a file or a folder, and give its key."""
        path = self._locate(written)
        try:
            if "\\" in written and not path.exists():
                return self._add(written.replace("\\", "/"))
            if not path.exists() or not written:
                neighbours = [p.name for p in path.parent.iterdir()] if path.parent.is_dir() else []
                advice = suggest(path.name, neighbours)
                advice = advice if advice.startswith("Did") else f"Check the path: it means {path}."
                raise ValueError(f"{written!r} does not exist. {advice}")
            for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
                if file.is_file() and str(file) not in self.files:
                    with file.open("rb") as opened:
                        self.files[str(file)] = digest_of_file(opened)
                    self.paths[self.files[str(file)]] = file
        except OSError as error:
            raise ValueError(f"{written!r} cannot be read: {error.strerror}.") from None
        return str(path)

    def _new_folder(self) -> Path:
        (folder := self.scratch / uuid.uuid4().hex).mkdir()
        return folder

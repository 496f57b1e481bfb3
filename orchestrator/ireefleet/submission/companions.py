"""Files that belong to a model although no job names them, such as what a script imports.

Nothing is run to find those. Code counts unless it plainly cannot run on a node: what stands under
`if __name__ == "__main__"` or `if TYPE_CHECKING`, and a function that no code which counts names.
"""

import ast
import mmap
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ireefleet_jobs.spec.job_spec import Case, Program

ONNX_TEST_MODEL, DATA_SET = "model.onnx", "test_data_set_"

# A `location` entry of a tensor's `external_data`, as protobuf lays it out.
_ONNX_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x07])")
_NEVER_TRUE = (
    "__name__ == '__main__'",
    "'__main__' == __name__",
    "TYPE_CHECKING",
    "typing.TYPE_CHECKING",
)
_IMPORTING_CALLS = ("import_module", "__import__")


def companions_of(source: Path, symbol: str) -> list[Path]:
    """The files beside a source that it cannot be read without."""
    if not source.is_file() or not source.stat().st_size:
        return []
    if source.suffix.lower() == ".py":
        return local_imports(source, symbol)
    return _external_data(source) if source.suffix.lower() == ".onnx" else []


def owner_of_data_sets(names: Collection[str]) -> str | None:
    """Find among a folder's files the model that its data sets are for, if that is clear."""
    models = [name for name in names if name.lower().endswith(".onnx") and name[0] != "."]
    if ONNX_TEST_MODEL in models:
        return ONNX_TEST_MODEL
    return models[0] if len(models) == 1 else None


def with_data_sets(program: Program, source: Path) -> Program:
    """Give an ONNX model that states no case one for each data set beside it.

    The source may also be a folder in ONNX's test layout, which stands for its model.
    """
    if os.path.isfile(source / ONNX_TEST_MODEL):  # noqa: PTH113 - it may be no usable path.
        program = program.replace(name=program.name or source.name)
        source = source / ONNX_TEST_MODEL
        program = program.replace(source=str(source))
    if program.case or source.suffix.lower() != ".onnx":
        return program
    data_sets = _in_order(source.parent, f"{DATA_SET}*/")
    if not data_sets or owner_of_data_sets(os.listdir(source.parent)) != source.name:  # noqa: PTH208
        return program
    cases = tuple(
        Case(
            name=data.name,
            inputs=_in_order(data, "input_*.pb"),
            expect=_in_order(data, "output_*.pb") or None,
        )
        for data in data_sets
    )
    return program.replace(case=cases)


def _in_order(parent: Path, pattern: str) -> list[Path]:
    return sorted(parent.glob(pattern), key=lambda path: (len(path.name), path.name))


def _external_data(model: Path) -> list[Path]:
    """Find the files of weights beside an ONNX model. The importer names any that is missing."""
    paths = (model.parent / name for name in external_data_names(model))
    return [path for path in paths if path.is_file()]


def stays_inside(name: str) -> bool:
    """Whether a file that another names lies in the same folder, or below it."""
    return name.isprintable() and not name.startswith("/") and ".." not in name.split("/")


def external_data_names(model: Path) -> list[str]:
    """List the files that an ONNX model names. It goes by pattern, as a client may have no ONNX."""
    if not model.stat().st_size:
        return []
    names = set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for end, varint in [(match.end(), match[1]) for match in _ONNX_LOCATION.finditer(data)]:
            length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint))
            names.add(data[end : end + length].decode(errors="replace"))
    return sorted({os.path.normpath(name) for name in names if stays_inside(name)})


def local_imports(script: Path, symbol: str) -> list[Path]:
    """The files that `script:symbol` imports from its folder, directly or through each other."""
    search = _Search(script.parent, names=set(symbol.split(".")))
    search.add_file(script)
    while called := [each for each in search.uncalled if each[1].name in search.names]:
        search.uncalled = [each for each in search.uncalled if each not in called]
        for path, function in called:
            search.read(path, function.body)
    return search.files[1:]


@dataclass
class _Search:
    root: Path
    names: set[str]
    """Every name that the code which counts has used."""
    files: list[Path] = field(default_factory=list)
    uncalled: list[tuple[Path, ast.FunctionDef]] = field(default_factory=list)
    """The functions whose bodies do not count yet."""

    def add_file(self, path: Path) -> None:
        if path in self.files or not path.is_file():
            return
        self.files.append(path)
        for statement in _statements_of(path):
            if _runs_only_when_named(statement):
                assert isinstance(statement, ast.FunctionDef)
                self.uncalled.append((path, statement))
                self.read(path, [statement.args])
            else:
                self.read(path, [statement])

    def read(self, path: Path, code: Sequence[ast.AST]) -> None:
        for node in _reachable(code):
            match node:
                case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                    self.names.add(name)
                case ast.Import():
                    for alias in node.names:
                        self._add_module(self.root, alias.name)
                case ast.ImportFrom():
                    self._add_members(path, node)
                case ast.Call() if ast.unparse(node.func).endswith(_IMPORTING_CALLS) and node.args:
                    self._add_by_name(path, node.args[0])

    def _add_module(self, start: Path, dotted: str) -> Path:
        """Add a module with the packages above it, and give its path without a suffix."""
        place = start
        for part in filter(str.isidentifier, dotted.split(".")):
            place = place / part
            package = place / "__init__.py"
            self.add_file(package if package.is_file() else place.parent / f"{part}.py")
        return place

    def _add_members(self, path: Path, statement: ast.ImportFrom) -> None:
        """Add each name that follows `import`, since it may be a module of that package."""
        start = self._start_of(path, statement.level)
        if start is None:
            return
        package = self._add_module(start, statement.module or "")
        members = [alias.name for alias in statement.names]
        if members == ["*"]:
            members = _exported_by(package / "__init__.py")
        self.names.update(members)
        for member in members:
            self._add_module(package, member)

    def _add_by_name(self, path: Path, name: ast.expr) -> None:
        """A name that is computed may be any module of the package that it seems to be in."""
        match name:
            case ast.Constant(value=str(dotted)):
                if start := self._start_of(path, len(dotted) - len(dotted.lstrip("."))):
                    self._add_module(start, dotted)
                return
            case (
                ast.JoinedStr(values=[ast.Constant(value=str(prefix)), *_])
                | ast.BinOp(left=ast.Constant(value=str(prefix)))
            ) if not prefix.startswith("."):
                package = self._add_module(self.root, prefix.rpartition(".")[0])
            case _:
                package = path.parent
        if package != self.root:
            for module in sorted(package.rglob("*.py")):
                self.add_file(module)

    def _start_of(self, path: Path, dots: int) -> Path | None:
        """The folder in which an import with that many leading dots starts, if it may be sent."""
        if not dots:
            return self.root
        depth = len(path.relative_to(self.root).parts)
        return path.parents[dots - 1] if dots < depth else None


def _statements_of(path: Path) -> list[ast.stmt]:
    try:
        return ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError, OSError):  # The importer will say what is wrong.
        return []


def _runs_only_when_named(statement: ast.stmt) -> bool:
    """A decorator may register a function, and Python itself calls a module's `__getattr__`."""
    return (
        isinstance(statement, ast.FunctionDef)
        and not statement.decorator_list
        and not statement.name.startswith("__")
    )


def _reachable(code: Sequence[ast.AST]) -> Iterator[ast.AST]:
    waiting = list(code)
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_TRUE:
            waiting += node.orelse
        else:
            yield node
            waiting += ast.iter_child_nodes(node)


def _exported_by(package: Path) -> list[str]:
    """The names in a package's `__all__`."""
    return [
        node.value
        for statement in _statements_of(package)
        if ast.unparse(statement).startswith("__all__")
        for node in ast.walk(statement)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]

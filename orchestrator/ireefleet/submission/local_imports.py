"""Find the Python files beside a script that it needs, so that no others leave the machine.

Nothing is run to find out. Code counts unless it plainly cannot run on a node: what stands under
`if __name__ == "__main__"` or `if TYPE_CHECKING`, and a function that no code which counts names.
"""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_NEVER_TRUE = (
    "__name__ == '__main__'",
    "'__main__' == __name__",
    "TYPE_CHECKING",
    "typing.TYPE_CHECKING",
)
_IMPORTING_CALLS = ("import_module", "__import__")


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
        """Each name that follows `import` may be a module of that package."""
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

"""A suite's config: one target, and lists of cases that can be rewritten in place."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ireefleet.submission.packing import flags_from
from ireefleet_jobs.base.errors import SpecError, at
from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.iree.flags import RunFlags
from ireefleet_jobs.spec.fields import Flags, Many, Name, Spec
from ireefleet_jobs.spec.job_spec import JobSpec, Program, Target
from ireefleet_jobs.spec.jobfile import read_text

FAILURE_LISTS = {Step.COMPILE: "expected_compile_failures", Step.VERIFY: "expected_run_failures"}
_SKIP_LISTS = {Step.COMPILE: "skip_compile_tests", Step.VERIFY: "skip_run_tests"}
_KEYS_IN_A_TARGET = {"flags": "iree_compile_flags", "run_flags": "iree_run_module_flags"}
_TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|(?P<code>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\w$.+-]+|\S)""", re.DOTALL
)


class _Keys(Spec):
    config_name: Name | None = None
    iree_compile_flags: Flags
    iree_run_module_flags: Flags = ()
    skip_compile_tests: Many[str] = ()
    skip_run_tests: Many[str] = ()
    expected_compile_failures: Many[str] = ()
    expected_run_failures: Many[str] = ()
    golden_times_ms: dict[str, Annotated[float, Field(ge=0)]] = {}
    tolerance_factor: Annotated[float, Field(gt=0)] = 1.1


@dataclass(frozen=True)
class SuiteConfig:
    path: Path
    text: str
    target: Target
    lists: dict[str, dict[str, str]]
    """For each list, its entries as they are written, by the end of a path that each means."""
    golden_times: dict[str, float]
    """The most seconds that a call should take, by the end of a path."""

    @staticmethod
    def read(path: Path) -> "SuiteConfig":
        text = read_text(path)
        try:
            keys = _Keys.of(parse_json5(text))
            with at("iree_run_module_flags"):
                RunFlags.parse(keys.iree_run_module_flags)
            with at("iree_compile_flags"):
                flags = tuple(flags_from(keys.iree_compile_flags, path.parent))
            name = keys.config_name or path.stem
            target = Target(
                name=name, stock=True, flags=flags, run_flags=keys.iree_run_module_flags
            )
        except SpecError as error:
            raise SpecError(error.problem, error.place, str(path)) from None
        names = (*FAILURE_LISTS.values(), *_SKIP_LISTS.values())
        lists = {name: {tail_of(entry): entry for entry in getattr(keys, name)} for name in names}
        scale = keys.tolerance_factor / 1000
        golden = {tail_of(entry): ms * scale for entry, ms in keys.golden_times_ms.items()}
        return SuiteConfig(path, text, target, lists, golden)


def read_configs(paths: Sequence[Path]) -> list[SuiteConfig]:
    """Read configs. Those that share a `config_name` go by their stems, or else by their paths."""
    configs = [SuiteConfig.read(path) for path in paths]
    for name_of in (lambda path: path.stem, lambda path: str(path.with_suffix(""))[-200:]):
        counts = Counter(each.target.label for each in configs)
        configs = [
            replace(each, target=each.target.replace(name=name_of(each.path)))
            if counts[each.target.label] > 1
            else each
            for each in configs
        ]
    return configs


def with_configs(spec: JobSpec, configs: Sequence[SuiteConfig], base: Path) -> JobSpec:
    """The configs' targets take the place of the spec's own."""
    programs = []
    for program in spec.program:
        tails = tails_of(program, base)
        xfail = dict[str, Step]()
        skip = dict[str, Step]()
        for config in configs:
            for into, lists in ((xfail, FAILURE_LISTS), (skip, _SKIP_LISTS)):
                if steps := [s for s, key in lists.items() if config.lists[key].keys() & tails]:
                    into[config.target.label] = steps[0]
        cases = tuple(case.replace(xfail={}) if case.xfail else case for case in program.case)
        program = program.replace(xfail=xfail, skip=skip, targets=(), case=cases)
        golden = {
            c.target.label: c.golden_times[t]
            for c in configs
            for t in c.golden_times.keys() & tails
        }
        programs.append(program.replace(golden_times=golden))
    return spec.replace(target=tuple(c.target for c in configs), program=tuple(programs))


@contextmanager
def locating(configs: Sequence[SuiteConfig]) -> Iterator[None]:
    """Put a problem with a config's target in that config's file and words."""
    try:
        yield
    except SpecError as error:
        match error.place:
            case ("target", int(index), *rest) if index < len(configs):
                place = tuple(_KEYS_IN_A_TARGET.get(str(key), key) for key in rest)
                raise SpecError(error.problem, place, str(configs[index].path)) from None
        raise


def tails_of(program: Program, base: Path) -> list[str]:
    """The ends of the full path of its case's folder, or of its file, shortest first."""
    path = os.path.abspath(os.path.join(base, str(program.source)))
    is_case = any(case.run_flags is not None or case.problem for case in program.case)
    if is_case or program.problem:
        paths = [os.path.dirname(path)]
    else:
        paths = [os.path.splitext(path)[0], path]
    parts = [each.split("/") for each in paths]
    return ["/".join(each[-n:]) for each in parts for n in range(1, len(each))]


def tail_of(entry: str) -> str:
    return os.path.normpath(entry.strip().replace("\\", "/")).strip("/")


def parse_json5(text: str) -> dict[str, Any]:
    import pyjson5

    try:
        data = pyjson5.decode(text)
    except pyjson5.Json5Exception as error:
        said, _, position = str(error.message).partition(" near ")
        line = (
            text.count("\n", 0, int("".join(filter(str.isdigit, position.split(",")[0])) or 0)) + 1
        )
        said = re.sub(r"b'(\w+)'", r"\1", said).replace("JSON5Value", "a value")
        raise SpecError(f"not valid JSON5 near line {line}: {said}. Correct it.") from None
    if not isinstance(data, dict):
        raise SpecError('a config is one object, such as { "iree_compile_flags": [] }.')
    return data


def edit_list(text: str, key: str, remove: Collection[str], add: Collection[str]) -> str:
    """A new entry goes before the first that sorts after it, which keeps a sorted list sorted."""
    for entry in remove:
        while found := next((t for t in _entries(text, key)[1:-1] if _value(t) == entry), None):
            text = _without(text, key, found)
    for entry in sorted(add):
        text = _with(_with_list(text, key), key, entry)
    return text


def _tokens(text: str) -> list[re.Match[str]]:
    return [token for token in _TOKEN.finditer(text) if token["code"]]


def _value(token: re.Match[str]) -> str | None:
    return str(parse_json5(f"{{v:{token[0]}}}")["v"]) if token[0][0] in "\"'" else None


def _entries(text: str, key: str) -> list[re.Match[str]]:
    """The list's tokens, with its brackets. A lone text in its place is given three times."""
    tokens = _tokens(text)
    for index, token in enumerate(tokens[:-2]):
        if token[0].strip("\"'") == key and tokens[index + 1][0] == ":":
            if (rest := tokens[index + 2 :])[0][0] != "[":
                return rest[:1] * 3
            return rest[: [each[0] for each in rest].index("]") + 1]
    return []


def _with_list(text: str, key: str) -> str:
    if not (tokens := _entries(text, key)):
        last = _tokens(text)[-2]
        comma = "" if last[0] in "{," else ","
        return f'{text[: last.end()]}{comma}\n  "{key}": []{text[last.end() :]}'
    lone = tokens[0]
    return text if lone[0] == "[" else f"{text[: lone.start()]}[{lone[0]}]{text[lone.end() :]}"


def _without(text: str, key: str, token: re.Match[str]) -> str:
    tokens = _entries(text, key)
    if tokens[0][0] != "[":
        return _with_list(text, key)
    index = [each.start() for each in tokens].index(token.start())
    before = tokens[index - 1]
    after = tokens[index + 1]
    head, tail = text[: token.start()], text[token.end() :]
    if after[0] == ",":
        tail = text[token.end() : after.start()] + text[after.end() :]
    elif before[0] == ",":  # Plain JSON must stay so.
        head = text[: before.start()] + text[before.end() : token.start()]
    if re.search(r"\n[ \t]*\Z", head) and (rest := re.match(r"[ \t]*(//[^\n]*)?\n", tail)):
        return head.rstrip(" \t") + tail[rest.end() :]
    return head + tail.lstrip(" ")


def _with(text: str, key: str, entry: str) -> str:
    tokens = _entries(text, key)
    quoted = json.dumps(entry, ensure_ascii=False)
    texts = [token for token in tokens if token[0][0] in "\"'"]
    indent = "    "
    if texts and (own_line := re.search(r"\n([ \t]*)\Z", text[: texts[0].start()])):
        indent = own_line[1]
    if following := next((token for token in texts if (_value(token) or "") > entry), None):
        previous = tokens[[token.start() for token in tokens].index(following.start()) - 1]
        # Above the comments on lines of their own, which are about the entry below them.
        line_end = re.match(r"[ \t]*(//[^\n]*)?\n[ \t]*", text[previous.end() : following.start()])
        at = previous.end() + line_end.end() if line_end else following.start()
        return f"{text[:at]}{quoted},\n{indent}{text[at:]}"
    last, between = tokens[-2], text[tokens[-2].end() : tokens[-1].start()]
    gap = between[len(between.rstrip()) :]
    comma = "" if last[0] in "[," else ","
    own_comma = "," if last[0] == "," else ""
    closing = gap if "\n" in gap else "\n  "
    new = f"{comma}{between.rstrip()}\n{indent}{quoted}{own_comma}{closing}"
    return text[: last.end()] + new + text[tokens[-1].start() :]

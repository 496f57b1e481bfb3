"""Rewrite the expected failures in configs and job files, to agree with a job's results."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from ireefleet.base.saving import replacing
from ireefleet.submission.sources import read_parts
from ireefleet.submission.suites.config import (
    FAILURE_LISTS,
    SuiteConfig,
    edit_list,
    read_configs,
    tails_of,
)
from ireefleet.submission.suites.discovery import default_name
from ireefleet_jobs.base.outcomes import NO_VERDICT, Outcome, Step, is_failure
from ireefleet_jobs.base.text import counted, encoding_of
from ireefleet_jobs.results.report import Result
from ireefleet_jobs.spec.job_spec import Case, Program, Target
from ireefleet_jobs.spec.jobfile import JobFile


def update_lists(
    sources: Sequence[str],
    configs: Sequence[Path],
    results: Sequence[Result],
    *,
    import_only: bool = False,
) -> list[str]:
    """Rewrite the configs, or with none the job files, and say what changed in each.

    What fails to import under `--import-only` may fail at a later step in a whole run, as MLIR
    does, so then an entry for such a step stays.
    """
    parts = read_parts(sources, has_configs=bool(configs))
    if not configs:
        return [_update_job_file(part.file, results, import_only) for part in parts if part.file]
    programs = [(program, part.base) for part in parts for program in part.spec.program]
    return [_update_config(config, programs, results) for config in read_configs(configs)]


def _update_config(
    config: SuiteConfig, programs: Sequence[tuple[Program, Path]], results: Sequence[Result]
) -> str:
    """Entries for cases that did not run stay."""
    tails = {default_name(program): tails_of(program, base) for program, base in programs}
    owners = Counter(tail for own in tails.values() for tail in own)
    depths = Counter(tail.count("/") for each in config.lists.values() for tail in each)

    def spelled(name: str) -> str:
        """Spell a case as deep as the other entries are, and deep enough to mean no other."""
        depth = max([name.count("/"), *(depth for depth, _ in depths.most_common(1))])
        return next(
            (t for t in tails[name] if t.count("/") >= depth and owners[t] == 1), tails[name][-1]
        )

    failing, tried, unlisted = {}, {}, 0
    for (name, target), group in _by_pair(results).items():
        if target == config.target.label and name in tails:
            steps = {Step.COMPILE if s is Step.IMPORT else s for s in map(_failing_step, group)}
            if len(steps) == 1 and steps <= {None, *FAILURE_LISTS}:
                failing[name] = steps.pop()
                tried[name] = _furthest_step(group)
            else:
                unlisted += sum(not result.as_expected for result in group)
    text, tally = config.text, Counter(unlisted=unlisted)
    for step, key in FAILURE_LISTS.items():
        entries = config.lists[key]
        cleared = (
            name for name in failing if failing[name] is not step and tried[name].reaches(step)
        )
        stale = entries.keys() & {tail for name in cleared for tail in tails[name]}
        kept = entries.keys() - stale
        add = {
            spelled(name)
            for name in failing
            if failing[name] is step and kept.isdisjoint(tails[name])
        }
        text = edit_list(text, key, [entries[tail] for tail in stale], add)
        tally.update(added=len(add), removed=len(stale))
    return _save(config.path, text, tally)


def _update_job_file(file: JobFile, results: Sequence[Result], import_only: bool) -> str:
    is_toml = file.path.suffix.lower() == ".toml"
    spec = file.spec()
    tally = Counter[str]()
    document: Any = tomlkit.parse(file.text) if is_toml else json.loads(file.text)
    programs = dict(zip(map(default_name, spec.program), _listed(document["program"]), strict=True))
    targets = {target.label for target in spec.target or (Target(),) if not target.sweep}
    for (name, target), group in _by_pair(results).items():
        if name in programs and (unexpected := sum(not result.as_expected for result in group)):
            listings = list(_listings(programs[name], group)) if target in targets else []
            tried, changes = _furthest_step(group), []
            for table, step in listings:
                if (step and not import_only) or _was_tried(table, target, tried):
                    changes += _set_xfail(table, target, step, is_toml)
            tally.update(changes or {"unlisted": unexpected})
    text = (
        tomlkit.dumps(document)
        if is_toml
        else json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    )
    return _save(file.path, text, tally)


def _by_pair(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    """Group results by program and target, leaving out each group that has one with no verdict."""
    pairs: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        pairs.setdefault((result.program, result.target), []).append(result)
    silent = NO_VERDICT | {Outcome.SKIPPED}
    return {
        pair: group
        for pair, group in pairs.items()
        if not any(r.outcome in silent or r.step == Step.INSTALL for r in group)
    }


def _furthest_step(results: Sequence[Result]) -> Step:
    """An entry for a later step was not tried, so it stays as it is."""
    return max((Step(result.step) for result in results), key=list(Step).index)


def _was_tried(table: Any, target: str, furthest: Step) -> bool:
    listed = Case(xfail=dict(table.get("xfail", {}))).xfail.get(target)
    return listed is None or furthest.reaches(listed)


def _failing_step(result: Result) -> Step | None:
    return Step(result.step) if is_failure(result.outcome) else None


def _listings(program: Any, results: Sequence[Result]) -> Iterator[tuple[Any, Step | None]]:
    """Yield each table of a program with what it should list: its own where all cases agree."""
    cases = _listed(program.get("case", []))
    steps = {_failing_step(each) for each in results}
    names = list(dict.fromkeys(result.case for result in results))
    if len(names) != len(cases):  # Some were left out, so only their own names can tell.
        names = [case.get("name") or case.get("function") for case in cases]
        names = [name if names.count(name) == 1 else "" for name in names]
    by_case = {name: {_failing_step(r) for r in results if r.case == name} for name in names}
    is_whole = all(by_case.values()) or {result.case for result in results} == {None}
    if len(steps) == 1 and is_whole and not (cases and steps == {Step.VERIFY}):
        yield program, steps.pop()
        yield from ((case, None) for case in cases)
    elif cases:
        if is_whole:
            yield program, None
        for case, name in zip(cases, names, strict=True):
            if len(by_case[name]) == 1:
                yield case, next(iter(by_case[name]))


def _set_xfail(table: Any, target: str, step: Step | None, is_toml: bool) -> list[str]:
    listed = table.get("xfail", {}).get(target)
    if listed == step:
        return []
    if step:
        table.setdefault("xfail", tomlkit.inline_table() if is_toml else {})[target] = step.value
    elif len(table["xfail"]) == 1:
        del table["xfail"]
    else:
        del table["xfail"][target]
    changes = ["added"] if step else []
    if listed:
        changes.append("removed")
    return changes


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value]


def _save(path: Path, text: str, tally: Counter[str]) -> str:
    """Save a file in the encoding, and with the line ends and the mode, that it had."""
    rest = ""
    if tally["unlisted"]:
        rest = (
            f" It has no way to list {counted(tally['unlisted'], 'unexpected result')}: state "
            "their cases and targets in a job file, and run them all."
        )
    if not tally["added"] and not tally["removed"]:
        return f"{path} is unchanged.{rest}"
    old = path.read_bytes()
    encoding = encoding_of(old)
    if "\r\n" in old.decode(encoding):
        text = text.replace("\n", "\r\n")
    with replacing(path) as file:
        file.write(text.encode(encoding))
    return f"Expected failures in {path}: {tally['added']} added, {tally['removed']} removed.{rest}"

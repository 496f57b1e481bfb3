"""Commands about what changed: between two jobs, for one case over many, and in speed."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from ireefleet.base.saving import STANDARD_OUTPUT
from ireefleet.base.terminal import say
from ireefleet.cli.invocation import Cli, Invocation
from ireefleet.cli.job_options import JobOptions, by_name
from ireefleet.cli.options import (
    Budget,
    FailOnOption,
    FileOption,
    JsonOption,
    LabelOptions,
    Retime,
    Threshold,
    Word,
    job_names,
    labels_of,
)
from ireefleet.cli.outputs import Destinations
from ireefleet.cli.run import differ_for, follow
from ireefleet.client.diffs import is_saved_report
from ireefleet.reports.diffs import render_diff
from ireefleet.reports.listings import render_case_histories, render_history
from ireefleet.reports.markdown import diff_markdown
from ireefleet.submission.suites.discovery import default_name
from ireefleet_jobs.base.errors import MissingFilesError, NotFoundError, RequestError
from ireefleet_jobs.changes.gating import verdict_on
from ireefleet_jobs.results.changes import kinds_to_fail_on
from ireefleet_jobs.results.report import Report
from ireefleet_jobs.spec.job_spec import Benchmark, JobSpec
from ireefleet_jobs.timing.comparison_jobs import with_versions
from ireefleet_jobs.timing.speeds import compare_recorded

_Side = Annotated[
    Word, Parameter(help="A job, or a report that --json wrote.", completer=job_names)
]


def diff(
    before: _Side,
    after: _Side,
    /,
    *,
    fail_on: FailOnOption = (),
    retime: Retime = False,
    threshold: Threshold = None,
    budget: Budget = None,
    json: JsonOption = None,
    markdown: FileOption = None,
    cli: Cli,
) -> int:
    """Say what changed from one job to another: what broke first, and why.

    Args:
        markdown: Write a summary for CI.
    """
    kinds = kinds_to_fail_on(fail_on or "worse")
    if json and json.resolve() in (Path(before).resolve(), Path(after).resolve()):
        raise RequestError(f"The diff would overwrite the report {json}. Give --json another name.")
    cli.outputs.prepare(Destinations(json=json, markdown=markdown))
    found = differ_for(cli, retime=retime, threshold=threshold, budget=budget).diff(before, after)
    if found.exit_status(kinds):
        found = found.replace(notes=[*found.notes, verdict_on(found, kinds)])
    has_a_store = retime or not is_saved_report(after)
    if markdown:
        text = diff_markdown(found, has_a_store=has_a_store)
        cli.outputs.save(markdown, "markdown", text.encode())
    rendered = render_diff(found, has_a_store=has_a_store)
    cli.outputs.emit(rendered, found, json, is_aside=markdown == STANDARD_OUTPUT)
    return found.exit_status(kinds)


def history(
    name: Word,
    /,
    *,
    target: Annotated[str | None, Parameter(metavar="NAME")] = None,
    label: LabelOptions = (),
    limit: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 20,
    verdicts: bool = False,
    json: JsonOption = None,
    cli: Cli,
) -> None:
    """Print a case's verdict in each job and since when it fails, and then its times.

    Args:
        name: A program, or one of its cases as PROGRAM/CASE.
        target: Only this target.
        limit: How many verdicts to print of each [20].
        verdicts: Leave out the times. --json then writes the verdicts.
    """
    histories = cli.fleet.case_history(name, target, labels=labels_of(label))
    series = []
    with suppress(NotFoundError):
        series = [] if verdicts else cli.fleet.history(name, target, labels=labels_of(label))
    if json and not verdicts and not series:
        raise NotFoundError(f"{name!r} was never timed. For its verdicts as JSON, add --verdicts.")
    rendered = (*render_case_histories(histories, limit), *render_history(series))
    cli.outputs.emit(rendered, histories if verdicts else series, json)


def compare(
    *sources: Annotated[Word, Parameter(required=True)],
    flag_set: Annotated[tuple[str, ...], Parameter(metavar="FLAGS")] = (),
    recorded: bool = False,
    fail_if_slower: bool = False,
    options: JobOptions = JobOptions(),
    to: Destinations = Destinations(),
    cli: Cli,
) -> int:
    """Time two jobs, models, targets, toolchains or flag sets in turns on one device.

    Args:
        sources: Two jobs, or what `run` takes. The baseline comes first.
        flag_set: Flags to compare. Give two sets, or one to compare it with no flags.
        recorded: For two jobs: use their own times, and run nothing.
        fail_if_slower: Exit with 1 if anything is slower.
    """
    are_jobs = len(sources) == 2 and not any(".py:" in e or os.path.lexists(e) for e in sources)
    if are_jobs and (flag_set or options.changes_more_than_timing):
        raise RequestError("Two jobs are compared as they are. Give only options of timing.")
    if recorded and not are_jobs:
        raise RequestError("--recorded compares two jobs. Give their ids.")
    if flag_set and len(options.toolchain) > 1:
        raise RequestError("Compare either toolchains or flag sets, not both at once.")
    cli.outputs.prepare(to)
    with cli.fleet.holding():
        if are_jobs:
            report = _compare_jobs(cli, sources, options, to, is_recorded=recorded)
        else:
            timed = replace(options, benchmark=True)
            with timed.applied_to(sources, partial(_with_rivals, flag_set)) as given:
                job = cli.fleet.submit(*sources, **given)
            report = follow(cli, job, to, owns_job=True)
    parts = (part for result in report.results for part in result.timed_parts)
    verdicts = [each.comparison.verdict for each in parts if each.comparison]
    if not verdicts:
        say("Nothing was compared: no case was timed on both sides.", sys.stderr)
    return report.exit_status or int(not verdicts or (fail_if_slower and "slower" in verdicts))


def _with_rivals(flag_sets: Sequence[str], spec: JobSpec) -> JobSpec:
    """Have whatever there are several of timed against the first."""
    if flag_sets:
        versions = []
        for flags in ("", *flag_sets) if len(flag_sets) == 1 else flag_sets:
            name = re.sub(r"--(iree-)?", "", flags)[:100] or "default"
            versions.append((name, {"flags": [flags]}))
        return with_versions(spec, by_name(versions))
    if spec.has_baselines:
        return spec
    if len(spec.target) > 1:
        first, *others = spec.target
        return spec.replace(target=(first, *(t.replace(against=first.label) for t in others)))
    if len(spec.program) == 2:
        before, after = spec.program
        return spec.replace(program=(before, after.replace(against=default_name(before))))
    raise RequestError(
        "There is nothing to compare. Give two jobs or two models, or one model with two of "
        "--target, --toolchain or --flag-set."
    )


def _compare_jobs(
    cli: Invocation,
    jobs: Sequence[str],
    options: JobOptions,
    to: Destinations,
    *,
    is_recorded: bool,
) -> Report:
    try:
        before, after = map(cli.fleet.job, jobs)
    except NotFoundError as error:
        raise NotFoundError(f"{error} If it is meant as a file, check the path.") from None
    settings = Benchmark.of(options.timing or {})
    if not is_recorded:
        try:
            return follow(cli, cli.fleet.compare(before.id, after.id, settings), to, owns_job=True)
        except MissingFilesError:
            say("`gc` has removed their files, so their recorded times are used.", sys.stderr)
    report = compare_recorded(after.report(), before.report(), settings.threshold)
    cli.outputs.emit_report(cli.fleet, report, to)
    return report

"""The command that writes a bundle."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ireefleet.base.terminal import say
from ireefleet.cli.job_options import overrides_from_options
from ireefleet.cli.options import Json, open_fleet, with_options
from ireefleet.cli.report_options import Destinations

if TYPE_CHECKING:
    from ireefleet.cli.overrides import Overrides

_MODELS_AND_JOBS = (
    ".toml",
    ".json",
    ".mlir",
    ".mlirbc",
    ".onnx",
    ".tflite",
    ".pt2",
    ".py",
    ".vmfb",
)


@with_options(overrides_from_options, "overrides")
def bundle(
    overrides: "Overrides",
    file: Annotated[Path, typer.Argument(help="The file to write.")] = Path("check-devices.pyz"),
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE]...", help="The job to carry, as `run` takes it."),
    ] = None,
    python: Annotated[
        list[str] | None,
        typer.Option(
            metavar="VERSION",
            help="A Python that it must run on. Repeatable. Default: 3.11 to 3.14.",
        ),
    ] = None,
    only_compiled: Annotated[
        bool, typer.Option("--only-compiled", help="Skip what does not compile.")
    ] = False,
    json: Json = None,
) -> None:
    """Write one file that runs a job, or only checks the devices, on a machine with no network."""
    from ireefleet.cli.output import prepare_outputs
    from ireefleet_jobs.base.errors import RequestError

    if file.is_dir() or (file.suffix.lower() in _MODELS_AND_JOBS and file.exists()):
        raise RequestError(
            f"{file} would be overwritten. Name the bundle first: devices bundle job.pyz {file}"
        )
    if sources:
        prepare_outputs(to := Destinations(json))
        _bundle_job(file, sources, overrides, python or [], only_compiled, to)
    elif python or only_compiled or json or overrides.changes_more_than_timing:
        raise RequestError(f"Those options go with a job. Name it after the bundle: {file} JOB")
    else:
        from ireefleet.bundle.device_check import write_device_check

        write_device_check(file)
        say(f"Copy it to the machine, and run: python3 {file.name}")


def _bundle_job(
    file: Path,
    sources: list[str],
    overrides: "Overrides",
    pythons: list[str],
    only_compiled: bool,
    to: Destinations,
) -> None:
    import sys

    from ireefleet.bundle.making import NothingCompiledError
    from ireefleet.cli.run import follow
    from ireefleet_jobs.base.text import counted
    from ireefleet_jobs.base.units import show_size

    with open_fleet() as fleet, overrides.applied_to(sources) as options:
        try:
            report = fleet.bundle(
                file,
                *sources,
                **options,
                pythons=pythons,
                only_compiled=only_compiled,
                wait=lambda job: follow(fleet, job, to, owns_job=True),
            )
        except NothingCompiledError as error:
            say(str(error), sys.stderr)
            raise typer.Exit(1) from None
    cases = counted(sum(result.outcome == "compiled" for result in report.results), "run")
    said = f"{file} ({show_size(file.stat().st_size)}) carries {cases}."
    say(f"{said} Copy it to the machine, and run: python3 {file.name}", sys.stderr)
    raise typer.Exit(0 if only_compiled else report.exit_status)

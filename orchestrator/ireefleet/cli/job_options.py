"""The options that `run` and `submit` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ireefleet.cli.completion import device_kinds
from ireefleet.cli.options import Labels, labels_of

if TYPE_CHECKING:
    from ireefleet.cli.overrides import Overrides

Sources = Annotated[
    list[str], typer.Argument(metavar="SOURCE...", help="Job files, models, or folders of them.")
]
Texts = list[str] | None


def overrides_from_options(
    target: Annotated[
        Texts,
        typer.Option(
            metavar="DEVICE[:ARCH]",
            help="What to compile for, such as cpu or cuda:sm_80, or a target of the job file by"
            " name. Repeatable.",
            autocompletion=device_kinds,
        ),
    ] = None,
    config: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A suite's config. Repeatable.")
    ] = None,
    select: Annotated[
        str | None,
        typer.Option(
            "-k",
            "--select",
            metavar="EXPR",
            help="Run only the cases whose names fit, such as 'conv and not int8'.",
        ),
    ] = None,
    toolchain: Annotated[
        Texts,
        typer.Option(
            metavar="VERSION|NAME",
            help="A release of IREE or your own build, for every target. Two are timed against "
            "each other.",
        ),
    ] = None,
    function: Annotated[
        str | None, typer.Option(metavar="NAME", help="The function to call.")
    ] = None,
    input: Annotated[
        Texts,
        typer.Option(
            metavar="TENSOR",
            help="An input, such as '2xf32=1 2', @x.npy or NAME:@x.npy. Repeatable.",
        ),
    ] = None,
    expect: Annotated[
        Texts, typer.Option(metavar="TENSOR", help="An expected output. Repeatable.")
    ] = None,
    flag: Annotated[
        Texts, typer.Option(metavar="FLAG", help="A compiler flag. Repeatable.")
    ] = None,
    input_type: Annotated[
        str | None, typer.Option(metavar="TYPE", help="The compiler's input type.")
    ] = None,
    import_type: Annotated[
        str | None, typer.Option(metavar="v1|v2", help="How to read a SavedModel.")
    ] = None,
    tags: Annotated[
        Texts, typer.Option("--tags", metavar="TAGS", help="The tags of a SavedModel's graph.")
    ] = None,
    exported_names: Annotated[
        Texts, typer.Option(metavar="NAMES", help="What to import of a SavedModel.")
    ] = None,
    keep_ir: Annotated[
        Texts,
        typer.Option(metavar="framework|input|phases", help="Intermediate IR to keep. Repeatable."),
    ] = None,
    rtol: Annotated[
        float | None, typer.Option(help="Relative tolerance, where a case states none.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(help="Absolute tolerance, where a case states none.")
    ] = None,
    accept: Annotated[
        Texts,
        typer.Option(
            metavar="METRIC=LIMIT",
            help="Judge whole outputs in place of elements, as with cosine=0.999. Repeatable.",
        ),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:NAME|TARGET", help="What gives the right outputs."),
    ] = None,
    frontend: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="What reads the source, such as torch or jax."),
    ] = None,
    benchmark: Annotated[
        bool, typer.Option("--benchmark", help="Time each case that verifies.")
    ] = False,
    streamed: Annotated[
        bool, typer.Option("--streamed", help="Time many calls that are waited for once.")
    ] = False,
    threads: Annotated[
        int | None,
        typer.Option(help="The CPU threads to time it with. Default: the physical cores."),
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How long to time each case [1s].")
    ] = None,
    threshold: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="The least difference in time that counts [5%]."),
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Keep each dispatch's time, and a device profile.")
    ] = False,
    emulate: Annotated[
        bool, typer.Option("--emulate", help="Let qemu stand in where no real device fits.")
    ] = False,
    compile_only: Annotated[
        bool, typer.Option("--compile-only", help="Stop after compiling.")
    ] = False,
    import_only: Annotated[
        bool, typer.Option("--import-only", help="Stop after importing.")
    ] = False,
    keep_outputs: Annotated[
        bool, typer.Option("--keep-outputs", help="Keep the outputs of cases that pass, too.")
    ] = False,
    no_cache: Annotated[
        bool,
        typer.Option("--no-cache", help="Import and compile again, and replace what was cached."),
    ] = False,
    name: Annotated[str | None, typer.Option(help="The job's name.")] = None,
    label: Labels = None,
    priority: Annotated[
        int | None, typer.Option(help="A job with a higher priority goes first [0].")
    ] = None,
) -> "Overrides":
    from ireefleet.cli.overrides import Overrides

    timing: dict[str, object] = {
        "threads": threads,
        "time": time,
        "threshold": threshold,
        "mode": "streamed" * streamed or None,
    }
    timing |= dict.fromkeys(("dispatches", "profile") if profile else (), True)
    timing = {key: value for key, value in timing.items() if value is not None}
    return Overrides(
        toolchains=toolchain or [],
        targets=target or [],
        configs=config or [],
        select=select,
        function=function,
        inputs=input,
        expect=expect,
        flags=flag or [],
        program={
            "input_type": input_type,
            "import_type": import_type,
            "tags": tags,
            "exported_names": exported_names,
            "keep_ir": keep_ir and ",".join(keep_ir).split(","),
            "rtol": rtol,
            "atol": atol,
            "accept": accept
            and dict(
                each.partition("=")[::2] for each in ",".join(accept).replace(" ", "").split(",")
            ),
            "reference": reference and _reference(reference),
            "frontend": frontend,
        },
        benchmark=timing if benchmark or timing else None,
        emulate=emulate,
        compile_only=compile_only,
        import_only=import_only,
        keep_outputs=keep_outputs,
        no_cache=no_cache,
        name=name,
        labels=labels_of(label),
        priority=priority,
    )


def _reference(text: str) -> dict[str, str]:
    """A file is meant from here, not from the folder of a job file."""
    return {"function": str(Path(text).absolute())} if ".py" in text else {"target": text}

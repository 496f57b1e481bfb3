"""What `--help` says beyond each option: the commands by task, and an example of each."""

from typing import TYPE_CHECKING

from typer.core import TyperGroup

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter

TASKS = {
    "Run models": ("run", "submit", "wait", "cancel", "retry", "resubmit"),
    "Read results": ("show", "jobs", "logs", "inspect", "fetch", "trace"),
    "Find the cause of a failure": ("explain", "repro", "bisect"),
    "See what changed": ("diff", "history", "compare"),
    "Look after machines": ("doctor", "devices", "toolchain", "node"),
    "Run a server": ("serve", "token", "webhook", "gc", "pin", "unpin"),
}

EXAMPLES = {
    "": ("run model.onnx", "run --help"),
    "run": (
        "run model.onnx",
        "run model.onnx --target cpu --target cuda --benchmark",
        "run models --baseline branch=main --markdown summary.md",
    ),
    "submit": ("submit job.toml --name nightly",),
    "wait": ("wait nightly --html report.html",),
    "cancel": ("cancel nightly",),
    "retry": ("retry nightly --wait",),
    "resubmit": ("resubmit nightly --toolchain 3.12.0",),
    "show": ("show nightly", "show report.json --html report.html"),
    "jobs": ("jobs --label branch=main --since 7d",),
    "logs": ("logs nightly compile",),
    "inspect": ("inspect model.onnx",),
    "fetch": ("fetch nightly --out nightly.zip",),
    "trace": ("trace nightly --out trace.json",),
    "explain": ("explain nightly", "explain nightly resnet --budget 10m"),
    "repro": ("repro nightly resnet --out repro",),
    "bisect": ("bisect model.onnx --good 3.11.0 --bad 3.14.0",),
    "diff": ("diff yesterday today", "diff main.json fix.json --fail-on worse,slower"),
    "history": ("history resnet --label branch=main",),
    "compare": ("compare model.onnx --target cpu --target vulkan", "compare yesterday today"),
    "doctor": ("doctor",),
    "devices": ("devices", "devices drain gpu-box"),
    "devices drain": ("devices drain gpu-box/cuda",),
    "devices restore": ("devices restore gpu-box/cuda",),
    "devices check": ("devices check gpu-box",),
    "devices bundle": ("devices bundle job.pyz model.onnx --target cuda:sm_80",),
    "toolchain": ("toolchain list",),
    "toolchain list": ("toolchain list",),
    "toolchain releases": ("toolchain releases",),
    "toolchain add": ("toolchain add my-branch ../iree-build",),
    "toolchain remove": ("toolchain remove my-branch",),
    "node": ("node --head", "node --join 10.0.0.5 --label pool=gpu"),
    "serve": ("serve", "serve --port 8340 --retain-age 30d"),
    "token": ("token create ci",),
    "token create": ("token create ci --role submit",),
    "token list": ("token list",),
    "token revoke": ("token revoke ci",),
    "webhook": ("webhook list",),
    "webhook add": ("webhook add team https://example.com/hook --label branch=main",),
    "webhook list": ("webhook list",),
    "webhook test": ("webhook test team",),
    "webhook remove": ("webhook remove team",),
    "gc": ("gc --older-than 30d --dry-run",),
    "pin": ("pin nightly",),
    "unpin": ("unpin nightly",),
}


def examples_of(command: str) -> str:
    """As an epilog. The backspace keeps its lines from being joined."""
    lines = (f"  ireefleet {example}" for example in EXAMPLES[command])
    return "\n".join(["\b", "Example:" if len(EXAMPLES[command]) == 1 else "Examples:", *lines])


class CommandsByTask(TyperGroup):
    def format_commands(self, ctx: "Context", formatter: "HelpFormatter") -> None:
        widest = max(map(len, self.commands))
        for task, names in TASKS.items():
            with formatter.section(task):
                formatter.write_dl(
                    [
                        (n.ljust(widest), (self.commands[n].help or "").split("\n\n")[0])
                        for n in names
                    ]
                )

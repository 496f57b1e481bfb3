"""The part of a tool's output that tells a user what went wrong."""

import re

from ireefleet_jobs.text import printable, shorten

_LONGEST_LINE = 400
_SIGNAL_FRAMES = re.compile(
    r"PrintStackTrace|SignalHandler|libc\.so|\babort\b|\braise\b|pthread_kill"
    # Nor does a frame with no name say where, or one of the drivers that every pass goes through.
    r"|^\(/|^[\w: ]*function_ref<|^mlir::PatternApplicator|GreedyPatternRewriteDriver\.cpp"
)


def compiler_problem(output: str) -> str:
    """The first error, with the source line and its caret where the compiler quotes them."""
    lines = [line for line in output.splitlines() if line.strip()]
    first = next((i for i, line in enumerate(lines) if re.search(r"\berror:", line)), 0)
    quoted = len(lines) > first + 2 and lines[first + 2].strip() == "^"
    fits = quoted and len(lines[first + 1]) < 160
    return "\n".join(
        shorten(each, _LONGEST_LINE) for each in lines[first : first + (3 if fits else 1)]
    )


def crash_site(output: str) -> str:
    """The failed assertion, or else the function on top of LLVM's stack dump."""
    if stated := re.search(r"(Assertion .* failed|LLVM ERROR: .*)", output):
        return shorten(stated[1], _LONGEST_LINE)
    frames = re.findall(r"^ *#\d+ 0x[0-9a-f]+ (.*)", output, re.MULTILINE)
    site = next((frame for frame in frames if not _SIGNAL_FRAMES.search(frame)), "")
    return shorten(site.replace("(anonymous namespace)::", "").partition("(")[0], 160)


def runtime_problem(error: str) -> str:
    """An IREE status without the runtime's own source locations and its stack."""
    text = re.sub(r"\S+\.(c|cc|h):\d+: ", "", error.strip().partition("\n")[0])
    text = re.sub(r"^(ValueError|RuntimeError): |; while (invoking|calling).*", "", text)
    return shorten(printable(text).rstrip(";: ."), _LONGEST_LINE)


def framework_problem(error: str) -> str:
    """A framework's message, which may run to pages, cut to its first lines."""
    lines = [line.strip() for line in printable(error).splitlines() if line.strip()]
    return shorten("\n".join(shorten(line, _LONGEST_LINE) for line in lines[:6]), 900)

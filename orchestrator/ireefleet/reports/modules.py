"""`--out`: a report's compiled modules as files."""

import re

from ireefleet_jobs.report import Report


def module_files(report: Report) -> dict[str, str]:
    """Digests by `PROGRAM.TARGET[.VARIANT].vmfb`. No name leaves its folder or takes another's."""
    files: dict[str, str] = {}
    for result in report.results:
        if result.artifact is None or result.outcome == "imported":
            continue
        parts = filter(None, (result.program, result.target, result.variant))
        stem = re.sub(r"[/\\]|^\.", "_", ".".join(parts)).encode()[:200].decode(errors="ignore")
        if files.setdefault(f"{stem}.vmfb", result.artifact) != result.artifact:
            files[f"{stem}.{result.artifact[7:15]}.vmfb"] = result.artifact
    return files

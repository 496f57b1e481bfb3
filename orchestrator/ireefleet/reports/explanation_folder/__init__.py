"""An explanation as a folder: the small program, a script that shows its fault, and an issue."""

import re
import shlex
from collections.abc import Iterator, Sequence

from ireefleet.reports.explanation_folder.issue import DISPATCH_FILE, issue_text
from ireefleet.reports.explanation_folder.job_file import job_file_text
from ireefleet.reports.files import Member, Reader
from ireefleet.reports.reproducer import Reproducer
from ireefleet_jobs.base.outcomes import Outcome, Step
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.iree.flags import COMPILE_ONE_DISPATCH
from ireefleet_jobs.planning.workflows.explain.subject import Subject
from ireefleet_jobs.protocol.records import TaskRecord
from ireefleet_jobs.protocol.steps.compile import CompileRequest
from ireefleet_jobs.protocol.steps.importing import ImportRequest
from ireefleet_jobs.results.causes import cause_of
from ireefleet_jobs.results.explanation import Explanation
from ireefleet_jobs.results.report import AttemptLog
from ireefleet_jobs.tensors.sources import Opener

_HEADING = """#!/bin/sh
# Exits with 1 while the fault is there, with 0 once it is fixed, and with 2 if it cannot tell.
case $0 in */*) cd "${0%/*}" || exit 2 ;; esac"""
_TOOLS = re.compile(
    r"(?:^|&& |timeout \S+ |\.py \d+ )(iree-[a-z-]+|python3|timeout)(?= )", re.MULTILINE
)


class ExplanationFolder:
    def __init__(
        self,
        explanation: Explanation,
        subject: Subject,
        work: Sequence[TaskRecord],
        logs: Sequence[AttemptLog],
    ) -> None:
        self._explanation, self._subject, self._logs = explanation, subject, logs
        self._result = subject.result
        if tuple(explanation.tasks) != subject.task_ids:
            failure = work[-1].answer.failure
            assert failure
            self._result = self._result.replace(
                outcome=failure.outcome, message=failure.message, files={}, timing=None
            )
        self._reproducer = Reproducer(self._result, work, logs, subject.program.limits)
        self._import: ImportRequest | None = self._reproducer.importing
        self._compile: CompileRequest | None = self._reproducer.compiling

    def digests(self) -> set[Digest]:
        dispatch = self._explanation.dispatch
        return self._reproducer.digests() | ({dispatch} if dispatch else set())

    def members(self, read: Reader, open: Opener) -> Iterator[Member]:
        assert self._import
        building, running, closing = self._reproducer.commands(open)
        yield "repro.sh", [self._script(building, running, closing).encode()]
        yield "README.txt", [self._reproducer.readme().encode()]
        yield from self._reproducer.files(read, open)
        if self._explanation.dispatch:
            yield DISPATCH_FILE, read(self._explanation.dispatch)
        run_script = self._reproducer.run_script(open)
        job = job_file_text(self._subject, self._import, self._compile, run_script)
        yield "job.toml", [job.encode()]
        issue = issue_text(
            self._explanation,
            self._result,
            commands=[*building, *running],
            dispatch_command=self._dispatch_command(),
            compiling=self._compile,
            run_script=run_script,
            logs=self._logs,
            open=open,
        )
        yield "issue.md", [issue.encode()]

    def _script(self, building: list[str], running: list[str], closing: list[str]) -> str:
        tools = dict.fromkeys(_TOOLS.findall("\n".join([*building, *running])))
        lines = [_HEADING]
        lines += (
            f"command -v {tool} >/dev/null || {{ echo '{tool} is not on the PATH.'; exit 2; }}"
            for tool in tools
        )
        if any(each.startswith(("python3 check.py", "python3 calls.py")) for each in running):
            lines.append("python3 -c 'import numpy' || exit 2")
        # Where a later command shows the fault, the failure of an earlier one is another fault.
        is_judged_after = self._result.outcome == Outcome.MISMATCH and len(running) > 1
        earlier = len(building) + is_judged_after if self._result.step == Step.VERIFY else 0
        commands = [*building, *running]
        lines += [f"failed() {{\n  status=$?\n  printf '%s\\n' \"$said\"\n  {self._recognition()}"]
        lines += ["  echo 'It fails, but in another way.'\n  exit 2\n}", "set -x"]
        lines += (f"{each} || exit 2" for each in commands[:earlier])
        lines += (
            f"said=$( {each} 2>&1) || {{ failed; }} 2>/dev/null" for each in commands[earlier:]
        )
        return "\n".join([*lines, *closing, ""])

    def _recognition(self) -> str:
        """Exits with 1 if a failure is this one, and not that of a missing file or a flag."""
        sign = ""
        match self._result.outcome:
            case Outcome.CRASH:
                return '[ "$status" -gt 128 ] && exit 1'
            case Outcome.TIMEOUT:
                return '[ "$status" = 124 ] && exit 1'
            case Outcome.MISMATCH | Outcome.DISAGREED:
                sign = "[FAILED]"
            case Outcome.ERROR:
                printed = "\n".join(each.log for each in self._logs)
                phrases = re.split(r"\b[TN_]\b|…", cause_of(self._result.message))
                sign = max(
                    (p.strip() for p in phrases if p.strip() in printed), key=len, default=""
                )
        return f"case $said in *{shlex.quote(sign)}*) exit 1 ;; esac"

    def _dispatch_command(self) -> str:
        if not (self._explanation.dispatch and self._compile):
            return ""
        arguments = [DISPATCH_FILE, *self._compile.flags, COMPILE_ONE_DISPATCH, "-o", "/dev/null"]
        return shlex.join(["iree-compile", *arguments])

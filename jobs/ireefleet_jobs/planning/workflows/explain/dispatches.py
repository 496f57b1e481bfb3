"""Cut a fault in code generation down to one dispatch: one kernel, as the compiler outlines it."""

from pathlib import PurePosixPath

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.iree.flags import COMPILE_ONE_DISPATCH
from ireefleet_jobs.planning.flow import Flow
from ireefleet_jobs.planning.workflows.explain.minimising import Finding
from ireefleet_jobs.planning.workflows.explain.search import Search
from ireefleet_jobs.planning.workflows.explain.side_by_side import side_by_side
from ireefleet_jobs.protocol.steps.importing import Imported

_FOLDER = "dispatches"
_AT_ONCE, _MOST_TRIED = 4, 32


def failing_dispatch(search: Search, found: Finding) -> Flow[Digest | None]:
    """None if the compiler fails before it has made any, or on none of them alone."""
    tester, source = search.tester, found.run.imported
    assert source
    dumping = f"--iree-hal-dump-executable-sources-to={_FOLDER}"
    dumped = yield from tester.compile(source, found.setup, "its dispatches", dumping)
    files = {n: d for n, d in dumped.answer.files.items() if n.startswith(f"{_FOLDER}/")}

    def fails(name: str) -> Flow[Digest | None]:
        dispatch = Imported(name=PurePosixPath(name).name, digest=files[name])
        done = yield from tester.compile(dispatch, found.setup, "a dispatch", COMPILE_ONE_DISPATCH)
        is_alike = search.subject.failed_like(Step.COMPILE, done.answer.failure)
        return files[name] if is_alike else None

    names = list(files)[:_MOST_TRIED]
    for start in range(0, len(names), _AT_ONCE):
        answers = yield from side_by_side([fails(name) for name in names[start : start + _AT_ONCE]])
        if digest := next(filter(None, answers), None):
            return digest
    return None

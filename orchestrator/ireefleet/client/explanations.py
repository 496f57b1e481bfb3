"""Write the folders of a job's explanations."""

from itertools import count
from pathlib import Path

from ireefleet.base.saving import save_archive, writing
from ireefleet.client.transports import Transport
from ireefleet.reports.files import file_name
from ireefleet_jobs.base.errors import RequestError
from ireefleet_jobs.results.explanation import Explanation, Explanations


def with_folders(transport: Transport, found: Explanations, out: Path) -> Explanations:
    def saved(each: Explanation) -> Explanation:
        if not each.tasks:
            return each
        try:
            zipped = transport.explanation_folder(found.job, each.result)
            path = _new_folder(out, file_name(each.program, each.target))
            save_archive(zipped, path)
        except RequestError as error:  # The answer must not be lost over that.
            return each.replace(notes=[*each.notes, f"It has no folder. {error}"])
        return each.replace(folder=str(path))

    return found.replace(explanations=[saved(each) for each in found.explanations])


def _new_folder(out: Path, name: str) -> Path:
    """An earlier folder may hold its user's own edits, and another command may want one too."""
    paths = (out / (name if number == 1 else f"{name}-{number}") for number in count(1))
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        return next(path for path in paths if path.suffix.lower() != ".zip" and _made(path))


def _made(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True

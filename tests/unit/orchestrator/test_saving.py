"""Files are written whole or not at all, and only ours are replaced."""

import os
import resource
import signal
import zipfile
from contextlib import contextmanager

import pytest

from ireefleet import Report, RequestError, Result
from ireefleet.base import saving
from ireefleet.base.settings import Settings
from ireefleet.cli.outputs import Outputs
from ireefleet.reports.files import zipped
from ireefleet.reports.formats import FORMATS
from ireefleet.reports.markdown import diff_markdown
from ireefleet_jobs.changes.diffing import diff_reports

RESULT = Result(program="p", case="c", target="t", outcome="passed", step="verify")
REPORT = Report(job="abc", name="n", state="succeeded", steps={}, results=[RESULT])
DIFF = diff_reports(REPORT, REPORT)
WRITTEN = [
    *((name, format.write(REPORT, tuple)) for name, format in FORMATS.items()),
    ("json", REPORT.model_dump_json(indent=2).encode()),
    ("json", DIFF.model_dump_json(indent=2).encode()),
    ("markdown", diff_markdown(DIFF).encode()),
]


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("IREEFLEET_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@contextmanager
def room_for(size):
    """The kernel fails each write beyond this size, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("write", [saving.write, saving.append])
def test_a_write_that_runs_out_of_room_leaves_the_earlier_file_whole(write, tmp_path):
    path = tmp_path / "base.json"
    path.write_bytes(b"the baseline")
    with pytest.raises(RequestError, match="Cannot write"), room_for(1 << 20):
        write(path, bytes(2 << 20))
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"the baseline", [path])


def test_a_folder_that_runs_out_of_room_has_no_part_of_its_files(tmp_path):
    members = [("repro.sh", [b"true"]), ("model.mlir", [bytes(2 << 20)])]
    with pytest.raises(RequestError, match="Cannot write"), room_for(1 << 20):
        saving.save_archive(zipped(members), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_replaced_file_keeps_its_mode_and_the_link_to_it(tmp_path):
    path = tmp_path / "private"
    path.touch(0o600)
    (tmp_path / "link").symlink_to(path)
    saving.write(tmp_path / "link", b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        Outputs(Settings.resolve().home).save(tmp_path / "pipe", "json", b"[]")
        assert reader.read() == b"[]"


@pytest.mark.parametrize(("format", "content"), WRITTEN, ids=[name for name, _ in WRITTEN])
def test_a_report_from_another_home_is_replaced_but_only_by_its_own_format(
    format, content, tmp_path
):
    path = tmp_path / "report"
    path.write_bytes(content)
    with pytest.raises(RequestError, match="would be overwritten"):
        Outputs(Settings.resolve().home).save(path, "csv" if format == "json" else "json", b"other")
    Outputs(Settings.resolve().home).save(path, format, b"new")
    assert path.read_bytes() == b"new"


def test_a_listing_is_replaced_until_somebody_edits_it(tmp_path):
    path = tmp_path / "jobs.json"
    for content in (b"[1]", b"[2]"):
        Outputs(Settings.resolve().home).save(path, "json", content)
    path.write_bytes(b"[2, 3]")
    with pytest.raises(RequestError, match="would be overwritten"):
        Outputs(Settings.resolve().home).save(path, "json", b"[4]")
    assert path.read_bytes() == b"[2, 3]"


def test_each_summary_of_a_step_is_added_to_the_others(tmp_path, monkeypatch):
    path = tmp_path / "step_summary"
    path.touch()
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(path))
    for text in (b"## a: failed\n", b"## b: succeeded\n"):
        Outputs(Settings.resolve().home).save(path, "markdown", text)
    assert path.read_bytes() == b"## a: failed\n\n\n## b: succeeded\n"


def test_a_zip_replaces_only_one_of_ours(tmp_path):
    path = tmp_path / "repro.zip"
    for content in (b"first", b"second"):
        saving.save_archive(zipped([("repro.sh", [content])]), path)
    with zipfile.ZipFile(path) as archive:
        assert archive.read("repro.sh") == b"second"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("repro.sh", "the user's own")
    before = path.read_bytes()
    with pytest.raises(RequestError, match="would be overwritten"):
        saving.save_archive(zipped([]), path)
    assert path.read_bytes() == before

"""The machine's other accounts cannot read what a fleet keeps, even under a umask of 022."""

import os
import stat
from contextlib import closing

import pytest

from ireefleet.base.settings import Settings
from ireefleet.store import Store


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def readable_by_others(folder):
    """The files with content that another account reaches through folders that are open to it."""
    if not mode_of(folder) & 0o011:
        return []
    found = []
    for entry in folder.iterdir():
        if entry.is_dir():
            found += readable_by_others(entry)
        elif mode_of(entry) & 0o044 and entry.read_bytes().strip(b"\0"):
            found.append(entry.name)
    return found


def use(settings):
    """Open a store, and put a large artifact in it. SQLite has its side files while it is open."""
    store = Store.open(settings)
    store.artifacts.commit([store.artifacts.stage([os.urandom(300_000)])])
    return closing(store)


def open_to_all(home):
    for path in (home, *home.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


def test_a_new_home_is_private_and_one_from_an_earlier_release_is_closed(tmp_path):
    with use(Settings(home := tmp_path / "share/ireefleet")):
        assert (mode_of(home), mode_of(home / "fleet.db")) == (0o700, 0o600)
    open_to_all(home)
    with use(Settings(home)):
        assert (mode_of(home), mode_of(home / "fleet.db")) == (0o700, 0o600)


def test_a_folder_of_the_users_keeps_its_mode_and_only_our_files_in_it_are_closed(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "notes.txt").write_text("mine")
    with use(Settings(project)):
        assert readable_by_others(project) == ["notes.txt"]
        (project / "scheduler.log").write_text("a line")
        open_to_all(project)
        with use(Settings(project)):
            assert readable_by_others(project) == ["notes.txt"]
    assert mode_of(project) == 0o755


def test_a_database_and_artifacts_outside_the_home_are_private_too(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    with use(Settings(tmp_path / "home", f"sqlite:///{shared}/jobs.db", f"{shared}/artifacts")):
        assert (shared / "jobs.db-wal").stat().st_size
        assert readable_by_others(shared) == []

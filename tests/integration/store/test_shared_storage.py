"""The store behind a pooler, and on a network disk."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psutil
import pytest
import sqlalchemy as sa
from support import eventually

from ireefleet import UnavailableError
from ireefleet.base.settings import Settings
from ireefleet.store import Store, database, disks

behind_pgbouncer = pytest.mark.parametrize("database_url", ["pgbouncer"], indirect=True)


@behind_pgbouncer
def test_a_statement_works_on_whichever_connection_the_pooler_gives(store):
    with ExitStack() as stack:  # Makes it open several.
        for _ in range(3):
            stack.enter_context(store.database.writing()).execute(sa.text("SELECT 1"))
    with ThreadPoolExecutor(3) as threads:
        assert {state.term for state in threads.map(lambda _: store.leases.state(), range(90))} == {
            0
        }


@behind_pgbouncer
def test_the_timeout_for_a_frozen_writer_goes_with_each_transaction_and_no_further(store):
    timeout = sa.text("SHOW idle_in_transaction_session_timeout")
    with ExitStack() as stack:
        writers = [stack.enter_context(store.database.writing()) for _ in range(4)]
        assert {each.scalar(timeout) for each in writers} == {f"{database.LEASE_SECONDS:.0f}s"}
    for _ in range(8):
        with store.database.reading() as connection:
            assert connection.scalar(timeout) == "0"


@pytest.fixture
def open_on(tmp_path, monkeypatch):
    """A listing of mounts stands in for NFS, and a host's name for another machine."""

    def open_on(machine, options="rw,vers=4.2"):
        mounts = [("/", "ext4", "rw"), (str(tmp_path), "nfs4", options)]
        listed = [SimpleNamespace(mountpoint=at, fstype=kind, opts=o) for at, kind, o in mounts]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
        monkeypatch.setattr(socket, "gethostname", lambda: machine)
        disks.keep_to_this_machine.cache_clear()
        with closing(Store.open(Settings(tmp_path))) as store:
            return store.leases.state()

    return open_on


def test_sqlite_on_a_network_disk_serves_one_machine_at_a_time(open_on, tmp_path, caplog):
    (folder := tmp_path / "fleet.db.machines").mkdir()
    script = "import fcntl, sys; fcntl.flock(f := open(sys.argv[1], 'w'), fcntl.LOCK_SH); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script, folder / "first"], stdin=subprocess.PIPE
    ) as first:
        eventually(lambda: (folder / "first").exists() and disks._is_locked(folder / "first"))
        with pytest.raises(UnavailableError, match=r"on nfs4, and first uses it.*IREEFLEET_DB"):
            open_on("second")
        assert not (tmp_path / "fleet.db").exists()
        first.communicate(b"\n")
    assert open_on("second") == open_on("second")
    assert caplog.text.count("only one machine may use it") == 1


def test_where_machines_do_not_see_each_others_locks_the_store_stays_with_the_first(
    open_on, tmp_path
):
    (tmp_path / "fleet.db.machines").mkdir()
    (tmp_path / "fleet.db.machines/first").touch()
    with pytest.raises(UnavailableError, match=r"remove \S+/first"):
        open_on("second", "rw,nolock")
    assert open_on("first", "rw,nolock")

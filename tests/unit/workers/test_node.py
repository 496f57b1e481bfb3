import threading

import pytest

from ireefleet_jobs.base.value import digest_of
from ireefleet_workers.attempts.blobs import BlobCache
from ireefleet_workers.children.process import ChildLog
from ireefleet_workers.children.watchdog import TaskFailedError
from ireefleet_workers.machine.locks import holding


def put(cache, data):
    (path := cache.staging_path()).write_bytes(data)
    return cache.adopt(path)


def test_the_cache_evicts_the_oldest_but_never_what_is_pinned(tmp_path):
    cache = BlobCache(tmp_path, capacity=20)
    pinned, old, new = (put(cache, bytes([n]) * 10) for n in range(3))
    cache.unpin([old, new])
    assert [cache.has(each) for each in (pinned, old, new)] == [True, False, True]


def test_a_damaged_file_in_the_cache_counts_as_missing(tmp_path):
    BlobCache(tmp_path, 100).path(digest_of(b"whole")).write_bytes(b"wh")
    assert not BlobCache(tmp_path, 100).has(digest_of(b"whole"))


def test_a_benchmark_and_other_work_exclude_each_other(tmp_path):
    give_up = threading.Event()
    give_up.set()

    def hold(alone):
        return holding(tmp_path.name, alone=alone, aborted=give_up)

    with hold(alone=False), hold(alone=False), pytest.raises(TaskFailedError), hold(alone=True):
        pass
    with hold(alone=True), pytest.raises(TaskFailedError), hold(alone=False):
        pass


def test_a_long_log_keeps_its_ends_and_cannot_steer_a_terminal():
    log = ChildLog()
    with open(log.fd, "wb", closefd=False) as file:
        file.write(b"first\x1b[2J" + b"." * 10**6 + b"last\0")
    text = log.take()
    log.close()
    assert text.startswith(r"first\x1b[2J")
    assert text.endswith(r"last\x00")
    assert len(text) < 10**5

"""The files are stand-ins, laid out as the kernel's documents on cgroup v1 and v2 describe."""

import pytest

from ireefleet_workers.base import resources

GIB = 1 << 30
NO_LIMIT_IN_V1 = 9223372036854771712


@pytest.fixture
def limits(tmp_path):
    def limits(memberships, mounts, files):
        for name, value in files.items():
            (path := tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
        lines = (
            f"3 2 0:2 {root} {tmp_path}/fs/{at} rw shared:9 - {kind}\n" for root, at, kind in mounts
        )
        (tmp_path / "mountinfo").write_text("".join(lines))
        (tmp_path / "cgroup").write_text(memberships)
        return resources.cpu_limit(tmp_path), resources.memory_limit(tmp_path)

    return limits


def test_under_v2_the_least_limit_on_the_path_holds(limits):
    files = {
        "a.slice/cpu.max": "250000 100000",
        "a.slice/memory.max": 8 * GIB,
        "a.slice/job/cpu.max": "max 100000",
        "a.slice/job/memory.max": "max",
        "a.slice/job/memory.high": 6 * GIB,
        "other.slice/memory.max": GIB,
    }
    assert limits("0::/a.slice/job\n", [("/", "", "cgroup2 cgroup2 rw")], files) == (2.5, 6 * GIB)


def test_under_v1_each_controller_has_a_path_of_its_own(limits):
    mounts = [
        ("/", "set", "cgroup cgroup rw,cpuset"),
        ("/", "cpu", "cgroup cgroup rw,cpu,cpuacct"),
        ("/", "memory", "cgroup cgroup rw,memory"),
    ]
    files = {
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
        "cpu/unit/cpu.cfs_quota_us": 150000,
        "cpu/unit/cpu.cfs_period_us": 50000,
        "memory/slurm/job_7/memory.limit_in_bytes": 4 * GIB,
        "memory/slurm/job_7/step_0/memory.limit_in_bytes": NO_LIMIT_IN_V1,
    }
    memberships = "5:cpuset:/x\n4:cpu,cpuacct:/unit\n3:memory:/slurm/job_7/step_0\n0::/\n"
    assert limits(memberships, mounts, files) == (3, 4 * GIB)


def test_in_a_container_the_mounts_root_is_its_own_group(limits):
    mounts = [("/docker/abc", "memory", "cgroup cgroup rw,memory")]
    files = {"memory/memory.limit_in_bytes": 2 * GIB}
    assert limits("3:memory:/docker/abc\n", mounts, files) == (None, 2 * GIB)


def test_a_node_offers_no_more_than_its_limits(monkeypatch):
    monkeypatch.setattr(resources, "cpu_limit", lambda: 0.4)
    monkeypatch.setattr(resources, "memory_limit", lambda: GIB // 2)
    assert (resources.usable_cores(), resources.usable_memory()) == (1, GIB // 2)

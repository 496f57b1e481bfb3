import re
import subprocess
import sys

import pytest
from services import Server
from support import EXAMPLES, adds, job_of, only

from ireefleet import ForbiddenError
from ireefleet_jobs.iree.toolchains import DISTRIBUTIONS

ONE_TWO = {"inputs": "2xf32=1 2", "expect": "2xf32=2 3"}


def test_a_release_that_cannot_be_had_is_an_error_that_no_list_excuses(run):
    spec = job_of(adds(1.0), target={"toolchain": "3.999.0"}, program={"xfail": {"cpu": "compile"}})
    result = only(run(spec))
    assert (result.outcome, result.step, result.as_expected) == ("error", "install", False)
    assert "3.999.0 cannot be installed" in result.message


def test_jobs_at_once_install_the_oldest_release_once_and_its_module_runs_only_there(
    fleet, run, tmp_path
):
    targets = [{"toolchain": "3.9"}, {"device": "rocm", "toolchain": "3.9.0", "run": False}]
    case = ONE_TWO | {"benchmark": {"time": "20ms"}}
    jobs = [fleet.submit(job_of(adds(1.0), case, target=target)) for target in targets]
    ran, compiled = (only(job.wait(timeout=600)) for job in jobs)
    assert (ran.outcome, ran.toolchain, compiled.outcome) == ("passed", "3.9.0", "compiled")
    fleet.download(ran.artifact, module := tmp_path / "old.vmfb")
    assert only(run(job_of(module, ONE_TWO))).outcome == "error"
    assert only(run(job_of(module, ONE_TWO, target=targets[0]))).outcome == "passed"


def test_registered_wheels_reach_the_node_outlive_gc_and_can_be_bisected(tmp_path):
    wanted = [f"{name}==3.11.0" for name in DISTRIBUTIONS]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", *wanted],
        cwd=tmp_path,
        check=True,
    )
    with Server(tmp_path / "home") as server:
        admin = server.fleet()
        fleet, other = (server.fleet(admin.create_token(name)) for name in ("one", "other"))
        fleet.add_toolchain("branch", *tmp_path.glob("*.whl"))
        with pytest.raises(ForbiddenError):
            other.remove_toolchain("branch")
        spec = job_of(EXAMPLES / "named_op.mlir")
        on_branch = job_of(adds(1.0), ONE_TWO, target={"toolchain": "branch"})
        assert only(fleet.submit(on_branch).wait(600)).outcome == "passed"
        admin.gc(older_than=0)
        found = fleet.bisect(spec, good="branch", bad="3.14.0", between=["3.999.0"])
        assert (found.last_good, found.untestable, found.first_bad) == (
            "branch",
            ["3.999.0"],
            "3.14.0",
        )
        assert found.result.step == "compile"
        assert "linalg.exp" in found.result.message


@pytest.mark.long
def test_a_bisection_through_a_server_outlives_its_client(cli, tmp_path):
    with Server(tmp_path / "served") as server:
        remote = ("--server", server.url, "--token", server.TOKEN)
        ends = ("--good", "3.11.0", "--bad", "3.14.0", "--between", "3.999.0")
        client = cli.start("bisect", EXAMPLES / "named_op.mlir", *ends, *remote)
        job = re.fullmatch(r"The bisection is job (\w+)\.\n", client.stderr.readline())[1]
        client.kill()
        cli.finish(client)
        done = cli("wait", job, *remote, "--html", "found.html")
    assert done.returncode == 0
    for text in (done.stdout, (tmp_path / "found.html").read_text()):
        assert "3.14.0 is the first bad toolchain, and 3.11.0 the last good one" in text

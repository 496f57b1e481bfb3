"""What the routes take and refuse, where no job has to run."""

import hashlib
import uuid

import numpy as np
import pytest
from support import CASES, adds, job_of

from ireefleet import ConflictError, ForbiddenError, RequestError, SpecError, UnauthorizedError

ONE_TWO = {"inputs": ["2xf32=1 2"], "expect": ["2xf32=2 3"]}
FOREVER = job_of(CASES / "spin.mlir", {"inputs": ["i32=0"]})


def user(server, role):
    return server.fleet(server.fleet().create_token(uuid.uuid4().hex, role))


def test_a_repeated_submission_makes_one_job(remote):
    assert len({remote.submit(job_of(adds(1.0)), key="once").id for _ in range(2)}) == 1


def test_another_job_with_a_used_key_is_refused_unless_it_is_another_users(server, remote):
    first = remote.submit(job_of(adds(1.0)), key="taken")
    for other in (job_of(adds(2.0)), job_of(adds(1.0), ONE_TWO), job_of(adds(1.0), cache=False)):
        with pytest.raises(ConflictError, match=first.id):
            remote.submit(other, key="taken")
    body = {"spec": {"program": [{"source": adds(2.0)}]}}
    sent = server.http().post("/api/v1/jobs", json=body, headers={"Idempotency-Key": "taken"})
    assert (sent.status_code, sent.json()["kind"]) == (409, "conflict")
    assert user(server, "submit").submit(job_of(adds(1.0)), key="taken").id != first.id


def test_the_servers_verdict_on_a_spec_is_the_same_error(remote):
    with pytest.raises(
        SpecError, match=r"target\[0\]\.flags\[0\]: .* The nearest is --iree-opt-level"
    ):
        remote.submit(job_of(adds(1.0), target={"flags": ["--iree-opt-levl=O2"]}))


def test_roles_and_ownership_are_enforced(server, remote):
    owner, other, viewer = user(server, "submit"), user(server, "submit"), user(server, "view")
    job = owner.submit(FOREVER)
    for refused in (
        lambda: viewer.submit(FOREVER),
        viewer.job(job.id).cancel,
        other.job(job.id).cancel,
        lambda: owner.gc(0),
        lambda: owner.create_token("me", "admin"),
    ):
        with pytest.raises(ForbiddenError):
            refused()
    remote.job(job.id).cancel()
    assert viewer.job(job.id).state == "cancelled"
    remote.revoke_token(remote.jobs(1)[0].submitter)
    with pytest.raises(UnauthorizedError):
        owner.jobs()


def test_limits_are_refused_by_name(server, remote):
    with pytest.raises(RequestError, match="limit of 30 MiB"):
        remote.submit(job_of(adds(1.0), {"inputs": [np.zeros(8 << 20, "f4")]}))
    endless = server.http().post("/api/v1/jobs", content=iter([b" " * (1 << 20)] * 65))
    assert (endless.status_code, endless.json()["kind"]) == (413, "too_large")
    spec = {"program": [{"source": "a.mlir"}] * 1000, "target": [{}] * 1000}
    assert "the limit is 250,000" in server.http().post("/api/v1/jobs", json={"spec": spec}).text


def test_a_request_can_name_no_path_of_the_server_and_none_outside_its_folder(server):
    digest = f"sha256:{hashlib.sha256(adds(1.0).encode()).hexdigest()}"
    assert server.http().put(f"/api/v1/artifacts/{digest}", content=b"other").status_code == 400
    server.http().put(f"/api/v1/artifacts/{digest}", content=adds(1.0)).raise_for_status()
    files = {"/p/a.mlir": digest, "/p/../../x": digest}
    for program, problem in (
        ({"source": str(CASES / "double.mlir")}, "no file that came with the job"),
        ({"source": "/p/a.mlir", "files": ["/p/../../x"]}, "not a usable file name"),
    ):
        refused = server.http().post(
            "/api/v1/jobs", json={"spec": {"program": [program]}, "files": files}
        )
        assert (refused.status_code, problem in refused.text) == (422, True)

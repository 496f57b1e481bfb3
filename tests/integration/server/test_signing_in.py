import uuid

import pytest
from services import signed_in
from support import adds, job_of

from ireefleet import RequestError


def test_a_session_ends_with_its_token_even_if_the_name_gets_another(server, remote):
    http, _ = signed_in(server, token := remote.create_token(name := uuid.uuid4().hex))
    assert server.http(None).get("/", headers={"Cookie": f"ireefleet={token}"}).status_code == 401
    remote.revoke_token(name)
    remote.create_token(name, "admin")
    assert http.get("/").status_code == 401
    remote.revoke_token(name)


@pytest.mark.parametrize("name", [" name", "name ", "na\u200bme", "a  b", "a\u00a0b"])
def test_a_name_that_only_looks_like_another_is_refused(remote, name):
    with pytest.raises(RequestError, match="stray space"):
        remote.create_token(name)


def test_revoking_the_last_admin_warns(cli):
    for name in ("one", "two"):
        cli("token", "create", name, "--role=admin")
    warnings = [cli("token", "revoke", name).stderr for name in ("one", "two")]
    assert ["last admin" in each for each in warnings] == [False, True]


def test_actions_need_the_role_the_proof_and_our_origin(server, remote):
    job = remote.submit(job_of(adds(1.0), target={"device": "cuda"}))
    cancel = f"/jobs/{job.id}/cancel"
    viewer, viewers_proof = signed_in(server, remote.create_token(uuid.uuid4().hex, "view"))
    admin, proof = signed_in(server, server.TOKEN)
    assert cancel not in viewer.get("/").text
    refused = [
        viewer.post(cancel, data=viewers_proof),
        viewer.post("/submit", data=viewers_proof, files={"files": ("a.mlir", adds(1.0))}),
        admin.post(cancel),
        admin.post(cancel, data=viewers_proof),
        admin.post(cancel, data=proof, headers={"Origin": "http://127.0.0.1:1"}),
        admin.post(cancel, data=proof, headers={"Sec-Fetch-Site": "same-site"}),
    ]
    assert [response.status_code for response in refused] == [403] * 6
    assert admin.post(f"/api/v1{cancel}").status_code == 401
    assert not job.state.is_finished
    assert admin.post(cancel, data=proof).status_code == 303
    assert job.state == "cancelled"

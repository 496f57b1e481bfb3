import uuid

import pytest
from browsing import sign_in, signed_in
from playwright.sync_api import expect

from ireefleet import RequestError


@pytest.mark.slow
def test_a_copied_cookie_ends_with_its_session_and_a_stale_tab_still_signs_out(
    page, server, remote
):
    token = remote.create_token(uuid.uuid4().hex, "view")
    sign_in(page, server.TOKEN)
    sign_in(other_tab := page.context.new_page(), token, "/signin")
    (cookie,) = page.context.cookies()
    assert token not in cookie["value"]
    copy = server.http(None)
    copy.cookies.set(cookie["name"], cookie["value"])
    assert copy.get("/").status_code == 200
    page.get_by_role("button", name="Sign out").click()
    expect(page).to_have_title("Sign in · ireefleet")
    assert copy.get("/").status_code == 401
    expect(other_tab).to_have_title("Sign in · ireefleet", timeout=60_000)  # It reloads by itself.
    other_tab.get_by_label("Token").fill("x" * 20_000)
    other_tab.get_by_role("button", name="Sign in").click()
    expect(other_tab.get_by_role("alert")).to_contain_text("too long for a token")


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

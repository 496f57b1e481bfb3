"""A result's page is true to what happened, and starts each workflow that concerns it."""

import io
import re
import time
import uuid
import zipfile

import numpy as np
import pytest
from boards import lay_out_build, replace_program
from browsing import faults_of, marked_row, page_of, sign_in
from playwright.sync_api import expect
from services import Server, signed_in
from support import CASES, adds, eventually, identity, job_of, matmul, only

from ireefleet_workers.base.software import installed_toolchain

VMVX = {"device": "vmvx"}
BROKEN = (CASES / "undefined_value.mlir").read_text()


def open_result(page, server, result):
    sign_in(page, server.TOKEN, f"/results/{result.id}")
    return page.get_by_role("main")


def test_wrong_outputs_are_drawn_by_the_rule_that_judged_them(page, server, remote):
    wide = np.zeros((2100, 2100), "i1")
    wide[2099, 7] = 1
    waves = np.sin(np.arange(64, dtype="f4")).reshape(2, 32)
    many = {"inputs": ["2xi32=0"] * 10, "expect": ["2xi32=0 123456"] * 10}
    report = remote.submit(
        job_of(
            identity(["tensor<2100x2100xi8>"]),
            {"inputs": "2100x2100xi8=0", "expect": wide},
            program={"name": "wide"},
        ),
        job_of(identity(["tensor<2xi32>"] * 10), many, program={"name": "many"}),
        job_of(
            identity(["tensor<2x32xf32>"]),
            {"inputs": waves, "expect": waves[::-1], "accept": {"cosine": 0.99}},
            program={"name": "whole"},
        ),
        job_of(adds(1.0), {"inputs": "2xf32=0", "expect": "3xf32=1"}, program={"name": "shape"}),
    ).wait()
    wide, many, whole, shape = report.results
    main = open_result(page, server, wide)
    expect(page.get_by_role("row", name="[2099, 7]")).to_be_visible()
    page.goto(f"/results/{many.id}")
    expect(page.locator("svg.sized")).to_have_count(8)
    expect(main).to_contain_text(re.compile(r"Only 8 outputs are drawn.*8.*9", re.DOTALL))
    expect(page.get_by_role("cell", name="123,456").first).to_be_visible()
    page.goto(f"/results/{whole.id}")
    expect(main).to_contain_text("judged as a whole")
    expect(main).not_to_contain_text("The tolerance is")
    assert faults_of(page) == []
    page.goto(f"/results/{shape.id}")
    expect(main).to_contain_text("differ in shape")


def test_a_disagreement_says_whose_value_is_whose(page, server, remote):
    narrow = {"name": "narrow", "flags": ["--iree-input-demote-i64-to-i32"]}
    source = """func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
      %0 = arith.fptosi %x : tensor<2xf32> to tensor<2xi64>
      %1 = arith.muli %0, %0 : tensor<2xi64>
      %2 = arith.sitofp %1 : tensor<2xi64> to tensor<2xf32>
      return %2 : tensor<2xf32>
    }"""
    spec = job_of(source, {"inputs": "2xf32=1 65536"}, target=[{"name": "wide"}, narrow])
    first, _ = remote.submit(spec).wait().results
    main = open_result(page, server, first)
    expect(main).to_contain_text(re.compile(r"The values of wide on \S+ come first"))
    expect(page.get_by_role("columnheader")).to_contain_text(["Index", "wide on", "narrow on"])
    expect(page.get_by_role("row", name="[1]").get_by_role("cell").nth(2)).to_have_text(
        re.compile(r"^0")
    )


def test_a_ceiling_stands_beside_its_value_and_a_tuning_starts_from_there(page, server, remote):
    keys = {"name": "ceilinged", "at_most": {"size": "1KB", "dispatches": 5}}
    over = only(remote.submit(job_of(matmul(8, 32), program=keys)).wait())
    open_result(page, server, over)
    expect(page.get_by_role("row", name="Dispatches")).to_contain_text("20%")
    expect(page.get_by_role("row", name="Size").locator(".shift")).to_have_count(1)
    expect(page.get_by_role("button", name="Explain")).to_have_count(0)
    page.get_by_label("Budget").fill("soon")
    page.get_by_role("button", name="Tune").click()
    expect(page.get_by_role("alert")).to_contain_text("soon")
    assert faults_of(page) == []
    page.get_by_label("Budget").fill("10m")
    page.get_by_role("button", name="Tune").click()
    expect(page.get_by_role("row", name="The baseline")).to_be_visible(timeout=120_000)
    expect(page.get_by_role("img", name="The confirmed gain")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")
    assert faults_of(page) == []
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the folder").click()
    names = zipfile.ZipFile(download.value.path()).namelist()
    assert {"job.toml", "flags.txt", "ceilinged.cpu.vmfb"} < set(names)


def test_compare_explains_and_a_search_that_cannot_begin_is_not_offered_again(page, server, remote):
    name = uuid.uuid4().hex
    good, bad = (
        remote.submit(job_of(source, target=VMVX, program={"name": name})).wait()
        for source in (adds(1.0), BROKEN)
    )
    sign_in(page, server.TOKEN, f"/compare?before={good.job}&after={bad.job}")
    page.get_by_role("button", name="Explain").click()
    expect(page.locator("#explanation")).to_contain_text("cannot be taken apart")
    expect(page.locator("#explanation").get_by_role("button")).to_have_count(0)
    page.goto(f"/jobs/{bad.job}")
    page.get_by_role("button", name="Investigate").click()
    expect(page.locator("#investigation")).to_be_visible()
    remote.job(remote.investigation(bad.job).job).cancel()


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("own") / "home", "--executor=local") as running:
        yield running


def test_a_timed_result_of_a_build_folder_renders_and_a_failure_is_bisected(
    browser, own_server, tmp_path
):
    with own_server.fleet() as remote, page_of(browser, own_server.url) as page:
        remote.add_toolchain(good := "sound-build", lay_out_build(tmp_path / "good"))
        refusing = 'case "$*" in *breaks*) echo "error: no" >&2; exit 1;; esac\n'
        refusing += f'exec {installed_toolchain().compiler} "$@"'
        replace_program(lay_out_build(tmp_path / "bad") / "tools/iree-compile", refusing)
        remote.add_toolchain(bad := "refusing-build", tmp_path / "bad")
        timed = job_of(
            adds(1.0), target={"toolchain": good}, program={"benchmark": {"time": "20ms"}}
        )
        report = remote.submit(timed).wait()
        main = open_result(page, own_server, only(report))
        expect(main).to_contain_text("They were taken by iree-benchmark-module")
        page.goto(f"/jobs/{report.job}")
        expect(page.locator("#state").get_by_role("link", name=good)).to_be_visible()
        assert good in own_server.http().get(f"/jobs/{report.job}/download/md").text

        (source := tmp_path / "breaks.mlir").write_text(adds(2.0))
        failure = only(remote.submit(job_of(source, target={"toolchain": bad})).wait())
        page.goto(f"/results/{failure.id}")
        page.get_by_label("A release that got it right").fill(good)
        page.get_by_role("button", name="Bisect").click()
        expect(page.locator("#conclusion")).to_contain_text(f"{bad} is the first bad toolchain")
        assert faults_of(page) == []


def test_a_cancelled_case_shows_what_ran_and_its_link_outlives_a_retry(browser, own_server):
    endless = (CASES / "spin.mlir").read_text()
    with own_server.fleet() as fleet, page_of(browser, own_server.url) as page:
        job = fleet.submit(job_of(endless, {"inputs": "i32=0"}, target=VMVX))
        eventually(lambda: any(each.startswith("verify") for each in job.progress().running))
        sign_in(page, own_server.TOKEN, f"/jobs/{job.id}")
        page.get_by_role("button", name="Cancel").click()
        stale = page.locator("form[action*=retry]").get_attribute("action")
        page.get_by_role("link", name="cancelled").click()
        expect(page.locator("summary", has_text="verify, attempt 1")).to_be_visible()
        job.retry()
        page.reload()
        expect(page.get_by_role("status").last).to_contain_text("is being decided anew")
        job.cancel()
        http, proof = signed_in(own_server, own_server.TOKEN)
        assert "already been retried" in http.post(stale, data=proof, follow_redirects=True).text
        assert job.state == "cancelled"


def test_a_pin_keeps_a_job_whole_and_an_emptied_one_offers_nothing_that_fails(browser, own_server):
    with own_server.fleet() as fleet, page_of(browser, own_server.url) as page:
        kept, lost = (
            fleet.submit(job_of(adds(n), {"expect": "2xf32=9"}, target=VMVX)).wait()
            for n in (5.0, 6.0)
        )
        sign_in(page, own_server.TOKEN, f"/jobs/{kept.job}")
        page.get_by_role("button", name="Pin").click()
        expect(page.get_by_role("button", name="Unpin")).to_be_visible()
        fleet.gc(older_than=0)
        whole = own_server.http().get(f"/jobs/{kept.job}/download/zip")
        assert any(
            n.endswith(".vmfb") for n in zipfile.ZipFile(io.BytesIO(whole.content)).namelist()
        )

        page.goto(f"/jobs/{lost.job}")
        page.get_by_role("button", name="Pin").click()
        expect(page.locator("#state")).to_contain_text("nothing more of it is ever removed")
        for path in (f"/jobs/{lost.job}", f"/results/{only(lost).id}"):
            page.goto(path)
            for link in page.locator("main a[href^='/']").all():
                assert own_server.http().get(link.get_attribute("href")).status_code == 200
            expect(
                page.get_by_role("button", name=re.compile("Retry|Explain|Bisect"))
            ).to_have_count(0)


def test_two_clicks_drain_once_and_the_form_keeps_its_ticks_and_its_files(
    browser, own_server, server
):
    with own_server.fleet() as fleet, page_of(browser, own_server.url) as page:
        (cpu,) = eventually(lambda: [d.id for d in fleet.devices() if d.id.endswith("/cpu")])
        sign_in(page, own_server.TOKEN, f"/devices#{cpu}")
        row = marked_row(page)
        page.clock.pause_at(time.time() + 60)  # However slow the machine, the clicks are close.
        page.reload()
        with page.expect_navigation():
            row.get_by_role("button", name="Drain").click()
        expect(row).to_contain_text("does not import or compile either")
        restore = row.get_by_role("button", name="Restore")
        restore.click(force=True)
        expect(restore).to_be_disabled()
        assert [each.id for each in fleet.devices() if each.is_drained] == [cpu]
        page.clock.resume()
        with page.expect_navigation():
            restore.click()
        row.get_by_role("button", name="Check").click()
        eventually(lambda: "check requested" in str([d.history for d in fleet.devices()]))

        sign_in(page.context.new_page(), server.TOKEN, server.url)  # It has a cookie of its own.
        page.goto("/")
        page.get_by_label("cpu").uncheck()
        page.get_by_label("vmvx").check()
        dropped = {"name": "a.mlir", "mimeType": "text/plain", "buffer": adds(3.0).encode()}
        page.set_input_files("[name=files]", dropped)
        page.get_by_label("Keys").fill("rtoll = 1")
        own_server.crash()
        expect(page.locator("#offline")).to_be_visible()
        own_server.start()
        expect(page.locator("#offline")).to_be_hidden()
        page.get_by_role("button", name="Submit").click()
        expect(page.get_by_role("alert")).to_contain_text("Did you mean 'rtol'")
        page.get_by_label("Keys").fill("")
        page.get_by_role("button", name="Submit").click()
        expect(page.get_by_role("main")).to_contain_text("a succeeded")
        expect(page.locator("#matrix thead th")).to_have_text(["Case", "vmvx"])
        assert "changed" not in [e.what for device in fleet.devices() for e in device.history]


def test_the_row_that_a_link_led_to_stays_marked_while_the_page_changes(browser, own_server):
    with own_server.fleet() as fleet, page_of(browser, own_server.url) as page:
        (cpu,) = eventually(lambda: [d.id for d in fleet.devices() if d.id.endswith("/cpu")])
        sign_in(page, own_server.TOKEN, f"/devices#{cpu}")
        row = page.locator(f"tr[id='{cpu}']")
        mark = page.evaluate(
            "(id) => getComputedStyle(document.getElementById(id)).backgroundColor", cpu
        )
        expect(page.locator("tbody tr").filter(has_not_text=cpu).first).not_to_have_css(
            "background-color", mark
        )
        for change, button in ((fleet.drain, "Restore"), (fleet.restore, "Drain")):
            change(cpu)
            expect(row.get_by_role("button", name=button)).to_be_visible()
            expect(row).to_have_css("background-color", mark)


def test_a_long_name_fits_a_phone(page, server, remote):
    token = remote.create_token(f"{uuid.uuid4().hex}{'w' * 28}")
    with server.fleet(token) as theirs:
        report = theirs.submit(job_of(adds(1.0), target=VMVX, name="w" * 60)).wait()
    sign_in(page, token)
    for path in ("/", "/signin", f"/jobs/{report.job}", f"/results/{only(report).id}"):
        page.goto(path)
        expect(page.get_by_role("navigation")).to_be_visible()
        assert faults_of(page) == [], path

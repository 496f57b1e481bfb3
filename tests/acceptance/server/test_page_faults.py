"""What a user comes to a page for is on it, in Chromium, at any width and by keyboard."""

import re
import time
import uuid
from datetime import UTC, datetime

import numpy as np
import recorded_times
from browsing import faults_of, marked_row, page_of, sign_in
from playwright.sync_api import expect
from services import Server, signed_in
from support import CASES, EXAMPLES, adds, eventually, job_of, matmul, only

from ireefleet import Point, Series
from ireefleet.reports.html import render

VMVX = {"device": "vmvx"}
QUICK = {"time": "20ms", "threads": 1}
BROKEN = (CASES / "undefined_value.mlir").read_text()
LONG = "encoder.layer.11.attention.self.query.MatMul_output_0_QuantizeLinear_" * 2


def timed(source, program, **more):
    return job_of(source, program={"name": program, "benchmark": QUICK}, **more)


def test_no_page_has_a_serious_fault_and_a_saved_report_holds_the_evidence(
    page, server, remote, tmp_path
):
    labels = {"branch": LONG[:60], "commit": "c" * 40, "run": "https://ci.test/1"}
    wrong = {
        "name": LONG[:70],
        "inputs": "40x100xf32=random",
        "expect": np.full((40, 100), np.pi, "f4"),
    }
    targets = [{"device": "cpu"}, VMVX]
    good, bad = (
        remote.submit(
            timed(adds(1.0), LONG, target=targets, labels=labels, name=LONG),
            job_of(source, program={"name": "breaks"}),
            job_of(adds(1.0, "40x100xf32"), wrong, program={"name": "wrong"}),
            job_of(EXAMPLES / "volume.onnx", {"inputs": f"3x3xf32={first} 2 3 2 3 4 5 2 7"}),
        ).wait()
        for source, first in ((adds(2.0), 3), (BROKEN, 0))
    )
    search = remote.explain(bad.job, "volume").job
    waiting = remote.submit(job_of(adds(1.0), target={"device": "cuda"}))
    page.goto("/signin")
    faults = {"/signin": faults_of(page)}
    sign_in(page, server.TOKEN)
    compare = f"/compare?before={good.job}&after={bad.job}"
    for path in (
        *("/", "/devices", "/toolchains?name=3.9.0", "/cases", "/cases?name=breaks", "/jobs/none"),
        *(f"/history?name={LONG}", "/compare", compare, f"{compare}&show=broke"),
        *(f"/jobs/{job}" for job in (bad.job, search, waiting.id)),
        *(f"/results/{result.id}" for result in bad.results[1:]),
    ):
        page.goto(path)
        faults[path] = faults_of(page)
    waiting.cancel()

    saved = server.http().get(f"/jobs/{bad.job}/download/html")
    (tmp_path / "report.html").write_bytes(saved.content)
    page.goto((tmp_path / "report.html").as_uri())
    faults["saved"] = faults_of(page)
    assert {path: found for path, found in faults.items() if found} == {}
    expect(page.locator("mark")).to_contain_text("%missing")
    expect(page.get_by_role("group", name="Det among its neighbours")).to_be_visible()
    expect(page.get_by_role("heading", name="4,000 of 4,000 elements off")).to_be_visible()
    expect(page.locator("pre", has_text="iree-compile").first).to_be_visible()
    expect(page.locator("a[href^='/']")).to_have_count(0)


def test_the_keyboard_leads_from_the_queue_to_a_results_device_and_toolchain(page, server, remote):
    def press(name):
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent").strip() == name:
                with page.expect_navigation():
                    page.keyboard.press("Enter")
                return
        raise AssertionError(f"Tab never reaches {name}")

    result = only(remote.submit(job_of(adds(1.0), target=VMVX, name="by keyboard")).wait())
    sign_in(page, server.TOKEN, "/?name=by keyboard")
    for name in ("by keyboard", "ran", result.device_id):
        press(name)
    expect(marked_row(page)).to_contain_text(result.device_id)
    press(f"iree {result.toolchain}")
    expect(marked_row(page)).to_contain_text(result.toolchain)


def test_compare_pairs_a_copy_on_another_target_and_knows_a_job_that_waits(page, server, remote):
    first = remote.submit(timed(adds(1.0), "original")).wait()
    copy = remote.submit(timed(adds(1.0), "original_v2", target=VMVX)).wait()
    sign_in(page, server.TOKEN, f"/compare?before={first.job}&after={copy.job}")
    expect(page.locator("#times tbody tr")).to_have_count(1)
    expect(page.locator("#times tbody a")).to_have_text([re.compile(r"\d+ .?s")] * 2)
    expect(page.locator("#added, #removed")).to_have_count(0)
    expect(page.locator(f"a[href='/jobs/{first.job}']")).to_be_visible()

    waiting = remote.submit(job_of(adds(1.0), target={"device": "cuda"}, name="waits for cuda"))
    page.get_by_label("After").fill("waits for cuda")
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("#unchecked")).to_contain_text("has not come to it yet")
    expect(page.locator("#removed")).to_have_count(0)
    waiting.cancel()


def test_a_shift_in_times_names_its_job_and_says_what_changed(browser, tmp_path):
    server = Server(tmp_path / "home", "--executor=local", env=recorded_times.ENVIRONMENT)
    with server, server.fleet() as remote, page_of(browser, server.url) as page:
        jobs = [
            remote.submit(
                timed(matmul(rows), "shifts", name="night", labels={"commit": f"c{n}"})
            ).wait()
            for n, rows in enumerate([8] * 4 + [1024] * 4)
        ]
        sign_in(page, server.TOKEN, "/history?name=shifts/main")
        expect(page.get_by_label("Program")).to_have_value("shifts/main")
        shift = page.locator("section .notice")
        expect(shift).to_contain_text(
            re.compile("commit=c4.*The source of shifts changed", re.DOTALL)
        )
        expect(shift.get_by_role("link", name="night")).to_have_attribute(
            "href", f"/jobs/{jobs[4].job}"
        )
        page.get_by_role("link", name=f"night ({jobs[5].job}) commit=c5").locator("circle").click()
        expect(page).to_have_url(f"/results/{only(jobs[5]).id}")


def test_a_new_toolchain_each_night_leaves_the_plots_labels_apart(page):
    figures = {"median_ms": 1, "ci_low_ms": 0.9, "ci_high_ms": 1.1, "is_noisy": False}
    points = [
        Point(
            at=datetime.now(UTC), job="j", result="r", toolchain=f"3.15.0rc202701{n:02}", **figures
        )
        for n in range(1, 32)
    ]
    series = Series(program="p", case="c", target="t", device_id="d", method="m", points=points)
    values = {"programs": ["p"], "name": "p", "found": [series], "page": 1, "size": 10, "total": 60}
    page.set_viewport_size({"width": 390, "height": 800})
    page.set_content(render("history", **values))
    names = page.locator("svg text", has_text="rc2027")
    boxes = sorted((each.bounding_box() for each in names.all()), key=lambda box: box["x"])
    edges = [edge for box in boxes for edge in (box["x"], box["x"] + box["width"])]
    assert [*edges, 390] == sorted([*edges, 390])
    expect(names.first).to_contain_text("0131")
    expect(page.get_by_text("1 to 10 of 60")).to_be_visible()


def test_a_mismatch_of_another_type_shows_what_it_really_got(page, server, remote):
    case = {"inputs": "2xf32=0.5", "expect": "2xi32=1"}
    result = only(remote.submit(job_of(adds(1.0), case, target=VMVX)).wait())
    sign_in(page, server.TOKEN, f"/results/{result.id}")
    expect(page.get_by_role("row", name="[0]").get_by_role("cell")).to_have_text(
        ["[0]", "1.5", "1", "0.5"]
    )


def test_a_double_click_does_nothing_twice_and_a_retry_counts_no_idle_time(page, server, remote):
    sign_in(page, server.TOKEN)
    form = {n: page.locator(f"[name={n}]").last.input_value() for n in ("form_id", "proof")}
    form |= {"job_name": (name := uuid.uuid4().hex), "target": "cpu"}
    page.set_input_files(
        "[name=files]", {"name": "a.mlir", "mimeType": "text/plain", "buffer": BROKEN.encode()}
    )
    page.get_by_label("Job name").fill(name)
    page.get_by_role("button", name="Submit").dblclick()
    expect(page.get_by_role("heading", level=1)).to_contain_text("failed")
    http, proof = signed_in(server, server.TOKEN)  # As a browser with no script would.
    assert http.post("/submit", data=form | proof, files={"files": ("a.mlir", BROKEN)}).is_redirect
    (job,) = remote.jobs(name=name)
    gone = http.post(
        "/submit", data=proof | {"target": "rocm"}, files={"files": ("a.mlir", BROKEN)}
    )
    assert "no longer has rocm" in gone.text

    page.get_by_label("Filter").fill("Error at compile")
    page.get_by_role("button", name="Apply").click()
    expect(page.locator("#matrix tbody tr")).to_have_count(1)

    retry = page.locator("form[action*=retry]").get_attribute("action")
    idle = time.time() - job.finished_at.timestamp()
    for _ in range(2):
        assert http.post(retry, data=proof).is_redirect
        remote.job(job.id).wait()
    assert len([each for each in remote.logs(job.id) if each.step == "compile"]) == 2
    (job,) = remote.jobs(name=name)
    assert job.seconds <= (job.finished_at - job.submitted_at).total_seconds() - idle


def test_a_drained_device_that_vanishes_says_so_and_can_be_restored(browser, tmp_path, vulkan):
    with Server(tmp_path / "home", "--executor=local") as server, server.fleet() as fleet:
        (device,) = eventually(lambda: [d.id for d in fleet.devices() if d.kind == "vulkan"])
        fleet.drain(device)
    server = Server(tmp_path / "home", "--executor=local", env={"VK_ICD_FILENAMES": "/none"})
    with server, page_of(browser, server.url) as page:
        while "slot" not in (text := server.http().get("/devices").text):
            assert "ireefleet node" not in text
        sign_in(page, server.TOKEN, "/devices")
        row = page.get_by_role("row", name=device)
        expect(row).to_contain_text(re.compile("offline.*drained.*no longer finds it", re.DOTALL))
        row.get_by_role("button", name="Restore").click()
        expect(row.get_by_role("button", name="Drain")).to_be_visible()

"""Chromium, and what every page must hold in it."""

import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright
from support import require

AXE = Path(sys.prefix, "axe/node_modules/axe-core/axe.min.js")
QUIET = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    require(program := shutil.which("chromium"), "Chromium: apt-get install chromium")
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, offline])


@contextmanager
def page_of(browser, url):
    """No page may open a dialog, break its own policy, or have a script fail."""
    context, problems = browser.new_context(base_url=url), []
    page = context.new_page()
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", problems.append)
    page.on("console", lambda said: problems.append(said.text) if "Policy" in said.text else None)
    yield page
    context.close()
    assert not problems


def sign_in(page, token, path="/"):
    page.goto(path)
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.type(token)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def marked_row(page):
    """The row that a link led to, whether or not the page has renewed it since."""
    return page.locator("tr:target, tr.marked")


_OUT_OF_SIGHT = """() => [
    ...[document.documentElement, ...document.querySelectorAll(".scroll")]
        .filter((each) => each.scrollWidth > each.clientWidth + 1),
    ...[...document.querySelectorAll("svg text")].filter((each) => {
        const box = each.getBoundingClientRect();
        return box.left < 0 || box.right > innerWidth || (box.height && box.height < 11);
    }),
].map((each) => each.ariaLabel ?? each.textContent.slice(0, 60))"""


def faults_of(page):
    """What axe-core calls serious, and what is cut off: wide and light, then narrow and dark."""
    require(AXE.exists(), "axe-core: npm install --prefix .venv/axe axe-core")
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    page.evaluate(AXE.read_text())
    found = []
    for width, scheme in ((1280, "light"), (390, "dark")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        violations = page.evaluate("axe.run({preload: false}).then((done) => done.violations)")
        found += [
            f"{width}: {each['id']}: {each['nodes'][0]['html'][:200]}"
            for each in violations
            if each["impact"] in ("serious", "critical")
        ]
        found += [f"{width}: cut off: {each}" for each in page.evaluate(_OUT_OF_SIGHT)]
    return found

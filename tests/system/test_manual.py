"""The manual's `sh` and `python` blocks run as written. `shell` marks what needs other machines."""

import re
import shutil
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from boards import Board, lay_out_build, replace_program
from services import Server, free_ports
from support import EXAMPLES, ROOT, eventually, processes_of

from ireefleet_jobs.base.faults import POLICIES, Retry

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITHOUT_A_SERVER = ("README.md", "server.md", "boards.md")


def blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """It spares each command the start of Ray."""
    with Server(tmp_path_factory.mktemp("manual") / "home") as server:
        yield {"IREEFLEET_SERVER": server.url, "IREEFLEET_TOKEN": server.TOKEN}


@pytest.fixture
def surroundings(page, tmp_path):
    """What a page takes its reader to have."""
    (tmp_path / "bin").mkdir()
    with ExitStack() as stack:
        if page.name == "own-build.md":
            lay_out_build(tmp_path / "iree-build")
        if page.name == "boards.md":
            board = stack.enter_context(closing(Board(tmp_path / "pi5.lab", cpu="cortex-a76")))
            ssh = f'exec {shutil.which("ssh")} -F {board.folder}/ssh_config "$@"'
            replace_program(tmp_path / "bin/ssh", ssh)
            (tmp_path / "boards.toml").write_text(blocks(page, "toml").rpartition("[[device]]")[0])
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("surroundings")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "sh") or blocks(p, "python")], ids=lambda p: p.name
)
def test_a_pages_commands_succeed(cli, shared, tmp_path, page):
    shutil.copytree(EXAMPLES, tmp_path / "jobs/examples", ignore=shutil.ignore_patterns("built"))
    (tmp_path / "example.py").write_text(blocks(page, "python"))
    script = blocks(page, "sh").replace("8340", str(free_ports(1)[0]))
    script = f"trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n{script}python example.py"
    environment = {"PATH": f"{tmp_path}/bin:{Path(sys.executable).parent}:/usr/bin:/bin"}
    environment |= {} if page.name in WITHOUT_A_SERVER else shared
    done = cli("-exc", script, program="bash", env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    eventually(lambda: not processes_of(cli.home))
    for shown in blocks(page, "text").splitlines():
        assert re.sub(r"Job \w+ ", "", shown) in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.is_file(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
            ], anchor


def test_the_table_of_faults_is_the_one_that_the_fleet_follows():
    text = (ROOT / "docs/faults.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (\w+) \| `?([\w ]+)`? \| ([\w, ]+) \|", text, re.MULTILINE)
    again = dict(zip(Retry, ("no", "once, alone", "may count", "free"), strict=True))
    assert rows == [
        (code, each.owner, each.outcome or "as first seen", again[each.retry])
        for code, each in POLICIES.items()
    ]

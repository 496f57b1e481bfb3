"""An installed package that does not load is the node's fault, and never the program's."""

import importlib
import site

import pytest

from ireefleet_workers.frontends.installation import require_sound_packages
from ireefleet_workers.runner.wire import BrokenInstallationError


@pytest.fixture
def error_of_importing(tmp_path, monkeypatch):
    for folder in ("site-packages", "project"):
        (tmp_path / folder).mkdir()
        monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path / "site-packages")])

    def error_of(name, files):
        for path, code in files.items():
            (tmp_path / path).write_text(code)
        importlib.invalidate_caches()
        with pytest.raises(RuntimeError) as raised:
            importlib.import_module(name)
        return raised.value

    return error_of


def test_a_package_that_does_not_fit_its_framework_is_the_nodes_fault(error_of_importing):
    files = {
        "site-packages/unfit_vision.py": "raise RuntimeError('operator nms does not exist')",
        "project/uses_vision.py": "import unfit_vision",
    }
    with pytest.raises(BrokenInstallationError, match="the installed unfit_vision does not load"):
        require_sound_packages(error_of_importing("uses_vision", files))


def test_a_users_wrong_call_of_a_sound_package_stays_the_users(error_of_importing):
    files = {
        "site-packages/sound_vision.py": "def net(): raise RuntimeError('no such size')",
        "project/calls_vision.py": "import sound_vision; sound_vision.net()",
    }
    assert require_sound_packages(error_of_importing("calls_vision", files)) is None

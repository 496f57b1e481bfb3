"""Which files leave the submitter's machine, and which never enter it."""

import pytest
from support import job_of

from ireefleet import SpecError
from ireefleet.submission.packing import FilePacker
from ireefleet.submission.sources import PreparedSubmission

PROJECT = {
    "utils/__init__.py": "__all__ = ['maths']",
    "utils/maths.py": "from . import constants\nfrom .deep.er import name",
    "utils/constants.py": "",
    "utils/deep/er.py": "from ..constants import name",
    "utils/deploy.py": "PASSWORD = 'hunter2'",
    "local_settings.py": "PASSWORD = 'hunter2'",
    "layers/dense.py": "",
    "layers/conv.py": "",
    "helper.py": "def build():\n  import layers.dense\ndef upload():\n  import local_settings",
}
MATHS = {"utils/__init__.py", "utils/maths.py", "utils/constants.py", "utils/deep/er.py"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def sent_with(job, folder):
    files = PreparedSubmission([job], FilePacker(folder)).submission.files
    return {path.removeprefix(f"{folder}/") for path in files}


@pytest.mark.parametrize(
    ("code", "needed"),
    [
        ("import utils.maths\nif __name__ == '__main__':\n  import local_settings", MATHS),
        ("from utils import maths", MATHS),
        ("from utils import *", MATHS),
        ("import utils", {"utils/__init__.py"}),
        ("def net():\n  from utils.maths import name", MATHS),
        ("def main():\n  import local_settings\nif __name__ == '__main__':\n  main()", set()),
        ("if TYPE_CHECKING:\n  import utils\nelse:\n  import layers.conv", {"layers/conv.py"}),
        ("import helper\ndef net():\n  helper.build()", {"helper.py", "layers/dense.py"}),
        ("@register\ndef other():\n  import layers.conv", {"layers/conv.py"}),
        ("importlib.import_module('layers.conv')", {"layers/conv.py"}),
        ("importlib.import_module(f'layers.{kind}')", {"layers/conv.py", "layers/dense.py"}),
        ("importlib.import_module(name)", set()),
        ("from .. import local_settings", set()),
    ],
)
@pytest.mark.parametrize("role", ["source", "reference"])
def test_a_python_file_is_sent_with_only_the_files_that_it_needs(tmp_path, code, needed, role):
    write(tmp_path, PROJECT | {"net.py": code, "a.mlir": "module {}"})
    script = f"{tmp_path}/net.py:net"
    job = job_of(script)
    if role == "reference":
        job = job_of(tmp_path / "a.mlir", program={"reference": script})
    assert sent_with(job, tmp_path) - {"a.mlir"} == {"net.py", *needed}


def test_a_saved_model_is_sent_without_what_else_its_folder_holds(tmp_path):
    model = {"m/saved_model.pb", "m/variables/variables.index", "m/assets/words.txt"}
    write(tmp_path, dict.fromkeys([*model, "m/.git/config", "m/.env", "m/train.csv"], "x"))
    assert sent_with(job_of(tmp_path / "m"), tmp_path) == model


@pytest.mark.parametrize(
    "name",
    [
        "a.pt2",
        "a.PT2",
        "a.keras",
        "a.h5",
        "a.py:Net",
        "a.jaxexport",
        "a.vmfb",
        "a.mlir",
        "a.mlirbc",
    ],
)
def test_a_hubs_file_that_can_hold_code_is_refused_before_it_is_fetched(
    tmp_path, monkeypatch, name
):
    monkeypatch.setattr("ireefleet.submission.hub.HubSource.fetch", pytest.fail)
    with pytest.raises(SpecError, match=r"never run.*hf download org/net a\."):
        sent_with(job_of(f"hf:org/net/{name}"), tmp_path)


def test_a_stated_frontend_cannot_make_code_of_a_hubs_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr("ireefleet.submission.hub.HubSource.fetch", pytest.fail)
    with pytest.raises(SpecError, match="Drop `frontend`"):
        sent_with(job_of("hf:org/net/model.onnx", program={"frontend": "torch"}), tmp_path)

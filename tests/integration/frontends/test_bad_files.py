import io
import zipfile

import pytest
from support import CASES, NEEDS_TFLITE, adds, job_of, only

from ireefleet import SpecError

pytestmark = pytest.mark.slow


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
NAMES = [
    "m.onnx",
    pytest.param("m.tflite", marks=NEEDS_TFLITE),
    "m.pt2",
    "m.keras",
    "m.mlir",
    "m.vmfb",
    "m/saved_model.pb",
]


def archive(member):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as zipped:
        zipped.writestr(member, "x" * 1000)
    return data.getvalue()


@pytest.fixture
def complaint(run, tmp_path):
    """What is said of a file, whether at submission or by its importer."""

    def complaint(name, content):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
        try:
            result = only(run(tmp_path / name.partition("/")[0]))
        except SpecError as error:
            return str(error)
        assert (result.outcome, result.step) == ("error", "import")
        return result.message

    return complaint


@pytest.mark.parametrize("name", NAMES)
def test_empty_files_pointers_and_web_pages_are_named_as_such(complaint, name):
    assert "is empty" in complaint(name, b"")
    assert "Git LFS pointer" in complaint(name, LFS_POINTER)
    assert "is a web page" in complaint(name, b"<!DOCTYPE html><title>404</title>")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.onnx", b"\x1c\0\0\0TFL3\0\0", "is a TFLite model, not a .onnx file"),
        pytest.param(
            "m.tflite",
            b"\x08\x08\x12\x07pytorch",
            "is an ONNX model, not a .tflite file",
            marks=NEEDS_TFLITE,
        ),
        ("m.onnx", (CASES / "spin.mlir").read_bytes(), "is text, not a .onnx file"),
        ("m.keras", b"\x89HDF\r\n", "is an HDF5 file"),
        ("m.pt2", archive("model/data.pkl"), "checkpoint of PyTorch's from torch.save"),
        ("m.pt2", archive("model/archive_format")[:500], "truncated"),
        ("m.keras", archive("config.json")[:500], "truncated"),
        ("m.onnx", b"\x08\x08\x12\x07pytorch\x3a\xff\x01\x0a", "truncated"),
        ("m/saved_model.pb", b"\x08\x01\x12\xff\x01\x0a", "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mislabelled_and_truncated_files_are_named_as_such(complaint, name, content, cause):
    assert cause in complaint(name, content)


@NEEDS_TFLITE
def test_a_truncated_tflite_model_is_named_as_such(complaint, export, tmp_path):
    assert "truncated" in complaint("m.tflite", export.cnn(tmp_path).read_bytes()[:3000])


def test_a_stated_frontend_reads_a_file_whatever_its_suffix(run, tmp_path):
    (source := tmp_path / "adds.txt").write_text(adds(1.0))
    case = {"inputs": "2xf32=1 2", "expect": "2xf32=2 3"}
    assert only(run(job_of(source, case, program={"frontend": "MLIR"}))).outcome == "passed"
    for frontend, message in [
        (None, "state its `frontend`"),
        ("onnx", "is text, which the onnx frontend does not read"),
        ("onyx", "Did you mean 'onnx'"),
    ]:
        with pytest.raises(SpecError, match=message):
            run(job_of(source, program={"frontend": frontend}))

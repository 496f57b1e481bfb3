"""Files that are no models of ours get their real names."""

import io

import pytest

from ireefleet_jobs.spec.other_files import refuse_other_formats
from ireefleet_workers.base.diagnostics import lacking_module


@pytest.mark.parametrize(
    ("head", "said"),
    [
        (b"\x14\0\0\0ORTM\0\0", "ORT format.*Give the .onnx file"),
        (b"GGUF\3\0\0\0", "GGUF file, which holds only weights"),
        (b"IRPA\0\0\0\0", "parameter archive"),
        (b'\x40\0\0\0\0\0\0\0{"a"', "safetensors file"),
        (b"\x1c\0\0\0ET12", "ExecuTorch"),
    ],
)
def test_a_known_format_is_named_whatever_its_suffix(head, said):
    with pytest.raises(ValueError, match=f"net.onnx is .*{said}"):
        refuse_other_formats("net.onnx", io.BytesIO(head))


@pytest.mark.parametrize(
    ("status", "said"),
    [
        ("NOT_FOUND; no type registered with name '!custom.string'", "custom module `custom`"),
        ("NOT_FOUND; required module 'other' not registered on the context", "module, `other`"),
    ],
)
def test_a_module_that_needs_another_is_told_which(status, said):
    assert said in lacking_module(status) and "--compile-only" in lacking_module(status)

"""Files that people bring as models under other names: what each is, and how to get a model."""

import re
import zipfile
from pathlib import PurePosixPath
from typing import IO

from ireefleet_jobs.spec.samples import SampleKind, kind_of_sample

_TO_EXPORT = "or save it with torch.export.save(torch.export.export(model, inputs), 'model.pt2')"
_STATE_DICT = (
    "a checkpoint of PyTorch's from torch.save, such as a state dict, which holds weights and not "
    "the model's code. Load it in a Python file, and give that as file.py:Name with --files and "
    f"the checkpoint, {_TO_EXPORT}."
)
_TORCHSCRIPT = (
    "a TorchScript module, which torch.export cannot read. Give the module that it was made from "
    f"as file.py:Name, {_TO_EXPORT}."
)
_ONLY_WEIGHTS = (
    "which holds only weights. Give the model that they belong to. MLIR takes them under "
    "`parameters`, and a Hugging Face model is the whole folder with its config.json."
)
_BY_MARK = {
    rb"....ORTM": (
        "a model in onnxruntime's own ORT format, which nothing turns back into ONNX. Give the "
        ".onnx file that it was converted from."
    ),
    rb"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19": _STATE_DICT,
    rb"....ET\d\d": (
        "an ExecuTorch program. Give the .pt2 file that torch.export.save writes of its model."
    ),
    rb"GGUF": f"a GGUF file, {_ONLY_WEIGHTS}",
    rb"IRPA": f"a parameter archive of IREE's, {_ONLY_WEIGHTS}",
    rb'....\x00\x00\x00\x00\{"': f"a safetensors file, {_ONLY_WEIGHTS}",
}
_PYTORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".zip")


def refuse_other_formats(name: str, file: IO[bytes]) -> None:
    """Say what a file is, if it is of a well-known kind that no frontend reads."""
    file.seek(0)
    head = file.read(16)
    what = next((text for mark, text in _BY_MARK.items() if re.match(mark, head, re.DOTALL)), "")
    if kind_of_sample(name) in (SampleKind.IMAGE, SampleKind.AUDIO):
        what = "a sample, and no model. Put --image or --audio before each, or use --samples DIR."
    members = _members_of(file)
    if "data.pkl" in members and "archive_format" not in members:
        what = _TORCHSCRIPT if "constants.pkl" in members else _STATE_DICT
    if what:
        raise ValueError(f"{name} is {what}")


def is_exported_program(name: str, file: IO[bytes]) -> bool:
    """Whether `torch.export.save` wrote a file that has one of PyTorch's other suffixes."""
    return name.lower().endswith(_PYTORCH_SUFFIXES) and "archive_format" in _members_of(file)


def _members_of(file: IO[bytes]) -> set[str]:
    """List the files in a zip archive. Any other file has none."""
    try:
        file.seek(0)
        if file.read(2) != b"PK":
            return set()
        with zipfile.ZipFile(file) as archive:
            return {PurePosixPath(member).name for member in archive.namelist()}
    except zipfile.BadZipFile:
        return set()
    finally:
        file.seek(0)

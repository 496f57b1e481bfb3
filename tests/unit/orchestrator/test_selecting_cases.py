"""`-k` chooses among a program's cases, and leaves the program as it is."""

import numpy as np
import pytest
from support import job_of

from ireefleet import SpecError
from ireefleet.submission.packing import FilePacker
from ireefleet.submission.sources import PreparedSubmission
from ireefleet_jobs.resolve.resolver import Resolver
from ireefleet_jobs.spec.requests import Submission


def resolved(job, folder, select=None):
    prepared = PreparedSubmission([job], FilePacker(folder), select=select)
    sent = Submission.model_validate_json(prepared.submission.model_dump_json())
    (program,) = Resolver(sent, prepared.packer.open, "3.14.0", 0, None).job().programs
    return program, sent.files


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("select", ["small", "large"])
def test_a_traced_model_keeps_the_shapes_of_the_cases_that_are_left_out(tmp_path, by_name, select):
    (tmp_path / "net.py").write_text("import torch")
    np.save(tmp_path / "large.npy", np.zeros((8, 4), np.float32))
    inputs = {"small": "2x4xf32=1", "large": tmp_path / "large.npy"}
    cases = [{"name": n, "inputs": {"x": x} if by_name else [x]} for n, x in inputs.items()]
    job = job_of(f"{tmp_path}/net.py:Net", *cases)
    whole, _ = resolved(job, tmp_path)
    part, files = resolved(job, tmp_path, select)
    assert [case.name for case in part.cases] == [select]
    assert part.model == whole.model and len(part.model.input_types) == 2
    assert (str(tmp_path / "large.npy") in files) == (select == "large")


@pytest.mark.parametrize(
    ("types", "said"), [(["8x4xf32"], "a list of its own"), ([["?x4xf32"]], "dynamic size")]
)
def test_input_types_that_are_misspelt_are_refused(tmp_path, types, said):
    (tmp_path / "net.py").write_text("import torch")
    with pytest.raises(SpecError, match=said):
        resolved(job_of(f"{tmp_path}/net.py:Net", program={"input_types": types}), tmp_path)

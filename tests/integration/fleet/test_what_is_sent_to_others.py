"""Reports, reproducers and explanations hold no path of the machine that made them."""

import sys

import pytest
from support import EXAMPLES, ROOT, job_of, only

from ireefleet.reports.formats import FORMATS

pytestmark = pytest.mark.slow


def test_a_link_error_shows_no_local_path(fleet, fleet_home, tmp_path):
    target = {"flags": ["--iree-input-demote-f64-to-f32=false"]}
    job = fleet.submit(job_of(EXAMPLES / "sine.mlir", target=target))
    report = job.wait(600)
    fleet.reproduce(only(report).id, tmp_path / "reproducer")
    fleet.explain(report.job, out=tmp_path / "explanation")
    sent = {path.name: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    sent |= {name: each.write(report, job.timeline, job.evidence) for name, each in FORMATS.items()}
    sent["json"] = report.model_dump_json().encode()

    for name in ("issue.md", "README.txt", "html"):
        assert b"Linking failed" in sent[name]
    for folder in (fleet_home, sys.prefix, ROOT):
        assert [name for name, content in sent.items() if str(folder).encode() in content] == []

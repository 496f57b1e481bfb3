import pytest
from support import CASES, EXAMPLES

from ireefleet.submission.packing import FilePacker
from ireefleet.submission.sources import PreparedSubmission
from ireefleet_jobs.planning.window import packed
from ireefleet_jobs.resolve.resolver import Resolver


@pytest.mark.parametrize("path", [CASES / "awkward.toml", EXAMPLES / "vulkan.toml"])
def test_a_packed_job_reads_as_the_job_did(tmp_path, path):
    packer = FilePacker(tmp_path)
    job = Resolver(PreparedSubmission([path], packer).submission, packer.open, "1", 0).job()
    large = [program.replace(cases=program.cases * 40) for program in job.programs]
    job = job.replace(programs=(*job.programs * 20, *large, *job.programs))
    unpacked = [each.replace(cases=tuple(each.cases)) for each in packed(job).programs]
    assert job.replace(programs=tuple(unpacked)).model_dump_json() == job.model_dump_json()

"""Which cases a folder or a file of samples gives, and what the report makes of their results."""

import pytest

from ireefleet.cli.job_options import JobOptions
from ireefleet.submission.hub import HubSource, files_of_model
from ireefleet.submission.samples import cases_of_samples
from ireefleet_jobs.results.report import ModelAnswer, Result
from ireefleet_jobs.results.samples import summarise_samples


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_of_a_text_is_a_sample(tmp_path, encoding):
    (tmp_path / "a.txt").write_text(" Zoë sits.\n\nIt rains.\n", encoding, newline="\r\n")
    cases = cases_of_samples(tmp_path / "a.txt")
    assert {each.name: each.text for each in cases} == {
        "line 1": "Zoë sits.",
        "line 3": "It rains.",
    }


def test_a_folder_gives_the_users_files_once_even_if_a_link_leads_back(tmp_path):
    for name in ("cats/1.jpg", "dogs/1.jpg", "Thumbs.db", "__MACOSX/._1.jpg", ".git/HEAD"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "dogs/up").symlink_to(tmp_path)
    assert [each.name for each in cases_of_samples(tmp_path)] == ["cats/1.jpg", "dogs/1.jpg"]


def test_a_folder_without_samples_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no sample"):
        cases_of_samples(tmp_path)


def result(id, outcome, step="verify", got=None):
    answer = got and ModelAnswer(got=got, expected="cat")
    fields = {"outcome": outcome, "step": step, "answer": answer, "sample": id}
    return Result.model_construct(id=id, program="p", target="cpu", **fields)


def test_agreement_goes_by_answers_and_counts_a_crash_but_no_unread_file():
    (summary,) = summarise_samples(
        [
            result("same", "passed", got="cat"),
            result("drifted", "mismatch", got="cat"),
            result("other", "passed", got="dog"),
            result("crashed", "crash"),
            result("unread", "error", "prepare"),
            result("lost", "lost"),
        ]
    )
    assert (summary.samples, summary.judged, summary.agreeing) == (6, 4, 2)
    assert summary.worst == ["crashed", "other", "drifted", "same"]


@pytest.mark.parametrize(
    ("written", "revision", "file"),
    [
        ("hf:o/m@refs/pr/1", "refs/pr/1", ""),
        ("hf:o/m@refs/pr/1/onnx/a.onnx", "refs/pr/1", "onnx/a.onnx"),
        ("hf:o/m@v1/onnx/a.onnx", "v1", "onnx/a.onnx"),
        ("hf:o/m/a.onnx@feature/x", "feature/x", "a.onnx"),
    ],
)
def test_a_revision_may_hold_slashes(written, revision, file):
    assert HubSource.parse(written) == HubSource("o/m", revision, file)


def test_shards_are_those_that_the_index_names_and_stay_in_its_folder(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    names = ["config.json", "processor_config.json", index.name, "odd-name.st", "notes.md"]
    index.write_text('{"weight_map": {"a": "odd-name.st", "b": "odd-name.st"}}')
    assert set(files_of_model(names, tmp_path.joinpath)) == set(names[:-1])
    index.write_text('{"weight_map": {"a": "../secret"}}')
    with pytest.raises(ValueError, match="in its own folder"):
        files_of_model(names, tmp_path.joinpath)


def test_each_text_gets_its_own_context_or_the_only_one():
    def pairs(*contexts):
        cases = JobOptions(text=("a", "b"), context=contexts)._cases()
        return [(each.text, each.context) for each in cases]

    assert pairs("1", "2") == [("a", "1"), ("b", "2")]
    assert pairs("1") == [("a", "1"), ("b", "1")]

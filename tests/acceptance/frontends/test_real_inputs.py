"""Sentences and pictures, from the command line to the report and the shipped folder."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
import tiny_models
import transformers
from services import Server
from support import job_of

from ireefleet import Report


def test_a_folder_of_pictures_gives_answers_and_one_error_for_each_bad_file(fleet_cli, tmp_path):
    folder = tiny_models.vit(tmp_path / "vit")
    paths = tiny_models.pictures(tmp_path / "photos")
    (tmp_path / "photos/cut.jpg").write_bytes(paths[-1].read_bytes()[:-300])
    (tmp_path / "photos/labels.csv").write_text("a,b")
    (tmp_path / "photos/.DS_Store").write_text("")
    done = fleet_cli("run", "vit", "--samples=photos", "--json=r.json", "--html=r.html")
    report = Report.model_validate_json((tmp_path / "r.json").read_text())
    results = {each.case: each for each in report.results}
    for name in ("cut.jpg", "labels.csv"):
        bad = results.pop(name)
        assert (bad.outcome, bad.step, name in bad.message) == ("error", "prepare", True)

    pipeline = transformers.pipeline("image-classification", folder)
    labels = {path.name: pipeline(str(path))[0]["label"] for path in paths}
    assert {name: (r.outcome, r.answer.got, r.answer.expected) for name, r in results.items()} == {
        name: ("passed", label, label) for name, label in labels.items()
    }
    (summary,) = report.samples
    assert (summary.samples, summary.judged, summary.agreement) == (7, 5, 1.0)
    assert report.steps["compile"].ran == 1
    for shown in (done.stdout, (tmp_path / "r.html").read_text()):
        assert "1x3x16x16xf32" in shown and "pinned" in shown.lower()


def test_sentences_share_one_dynamic_module_whose_script_runs(fleet_cli, tmp_path):
    folder = tiny_models.bert(tmp_path / "ner", "TokenClassification", ["O", "B-PER", "I-PER"])
    texts = ["Anna lives in Paris.", "who?"]
    (tmp_path / "lines.txt").write_text("\n\n".join(texts), "utf-8-sig", newline="\r\n")
    report = fleet_cli.json("run", "ner", "--samples=lines.txt", "--dynamic", "--out=ship")
    results = {each["case"]: each for each in report["results"]}
    assert {name: each["outcome"] for name, each in results.items()} == dict.fromkeys(
        ["line 1", "line 3", "main[small]", "main[odd]", "main[large]"], "passed"
    )
    assert report["steps"]["compile"]["ran"] == 1
    found = transformers.pipeline("ner", folder, aggregation_strategy="simple")(texts[0])
    said = "; ".join(f"{each['entity_group']}: {each['word']}" for each in found)
    assert results["line 1"]["answer"] == {"got": said, "expected": said}

    manifest = json.loads((tmp_path / "ship/ner.cpu.json").read_text())
    inputs = [(each["name"], each["type"]) for each in manifest["functions"][0]["inputs"]]
    names = ("input_ids", "attention_mask", "token_type_ids")
    assert (inputs, manifest["pinned_to"]) == ([(name, "?x?xi64") for name in names], None)
    subprocess.run([sys.executable, tmp_path / "ship/ner.cpu.py"], check=True)

    assert manifest["functions"][0]["inputs"][0]["limits"][0]["most"] == 32
    script = runpy.run_path(str(tmp_path / "ship/ner.cpu.py"))
    with pytest.raises(ValueError, match=r"shape \(1, 33\), where main takes \(.*, \d to 32\)"):
        script["call"](script["load"](), "main", *[np.ones((1, 33), np.int64)] * 3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "task", "options", "sample"),
    [
        ("microsoft/resnet-50", "image-classification", {}, "image"),
        ("dslim/bert-base-NER", "ner", {"aggregation_strategy": "simple"}, "text"),
    ],
)
def test_published_models_answer_as_their_pipelines_do(tmp_path, name, task, options, sample):
    given = "Ada Lovelace wrote to Charles Babbage in London."
    if sample == "image":
        given = str(tiny_models.pictures(tmp_path / "pictures")[-1])
    with Server(tmp_path / "home") as server:
        (result,) = server.fleet().submit(job_of(f"hf:{name}", {sample: given})).wait(600).results
    found = transformers.pipeline(task, name, **options)(given)
    entities = (f"{each.get('entity_group')}: {each.get('word')}" for each in found)
    said = found[0].get("label") or "; ".join(entities)
    assert (result.outcome, result.answer.got) == ("passed", said)

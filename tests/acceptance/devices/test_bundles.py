"""Bundles that carry a job, run where there is nothing but Python and a driver."""

import json
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from services import Server
from standin import MANY, Gpus, twice
from support import CASES, EXAMPLES, Cli, adds, eventually, job_of, require

from ireefleet import Report, RequestError
from ireefleet.bundle.making import write_device_check
from ireefleet.bundle.packages import THIS_PYTHON
from ireefleet.reports.files import zipped

ONLY_THIS = [THIS_PYTHON]

PHONES = "vp_android_baseline_2022"


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Runs a bundle in namespaces of its own: no network, and a Python with no packages."""
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc"]
    require(subprocess.run([*apart, "true"]).returncode == 0, "user namespaces")
    venv.create(python := tmp_path_factory.mktemp("python"), symlinks=True)

    def run(bundle, *options, env=None):
        (temporary := bundle.parent / "tmp").mkdir(exist_ok=True)
        ran = subprocess.run(
            [shutil.which(apart[0]), *apart[1:], python / "bin/python", bundle, *options],
            env={"PATH": "/nowhere", "HOME": "/nowhere", "TMPDIR": temporary} | (env or {}),
            cwd=bundle.parent,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert "Traceback" not in ran.stderr, ran.stderr
        assert [each for each in temporary.iterdir() if each.suffix != ".lock"] == []
        return ran

    return run


def report_beside(bundle):
    return Report.model_validate_json(bundle.with_name("report.json").read_text())


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    targets = ("--target=cuda:sm_90", f"--target=vulkan:{PHONES}", f"--python={THIS_PYTHON}")
    made = Cli(folder / "home", folder)("devices", "bundle", "many.pyz", MANY, *targets)
    assert made.returncode == 0, made.stderr
    return folder / "many.pyz"


def test_it_passes_on_the_stand_in_and_on_lavapipe_and_show_reads_its_report(
    many, bare, vulkan, cli, tmp_path
):
    gpus = Gpus(tmp_path / "gpus", 4)
    assert bare(many, "--html=there.html", env=gpus.environment).returncode == 0
    results = report_beside(many).results
    assert [(r.outcome, r.device_id.split("/")[1]) for r in results] == [
        *[("passed", "cuda")] * 24,
        *[("passed", "vulkan")] * 24,
    ]
    assert gpus.used() == {0, 1, 2, 3}

    shown = cli("show", many.with_name("report.json"), "--html=here.html")
    assert (shown.returncode, "48 passed" in shown.stdout) == (0, True)
    assert "NVIDIA H100" in shown.stdout
    assert (tmp_path / "here.html").read_text() == many.with_name("there.html").read_text()
    assert not (tmp_path / "home/fleet.db").exists()


def test_it_quarantines_a_gpu_that_gives_wrong_numbers(many, bare, tmp_path):
    (gpus := Gpus(tmp_path / "gpus", 2)).strike(1, "wrong")
    ran = bare(many, "--target=cuda", env=gpus.environment)
    assert (ran.returncode, gpus.used()) == (0, {0})
    assert "is quarantined" in ran.stdout
    assert {result.outcome for result in report_beside(many).results} == {"passed", "skipped"}


def test_a_target_with_no_device_is_no_success(many, bare):
    assert bare(many, "--target=cuda").returncode == 3
    assert {r.outcome for r in report_beside(many).results} == {"unplaceable", "skipped"}
    assert "libcuda.so" in report_beside(many).results[0].message
    assert bare(many, "--json", many.name).returncode == 2
    refused = bare(many, "--target=rocm")
    assert (refused.returncode, "It has cuda-sm_90, vulkan" in refused.stderr) == (2, True)


def test_when_its_time_is_up_it_still_writes_what_it_has(many, bare, tmp_path):
    (gpus := Gpus(tmp_path / "gpus", 1)).strike(0, "hung")
    assert bare(many, "--target=cuda", "--time-limit=3s", env=gpus.environment).returncode == 1
    assert {r.outcome for r in report_beside(many).results} == {"cancelled", "skipped"}


@pytest.mark.parametrize("moment", ["unpacking", "running"])
def test_ctrl_c_at_any_moment_leaves_nothing_behind_and_blames_nothing(many, tmp_path, moment):
    (gpus := Gpus(tmp_path / "gpus", 1)).strike(0, "hung")
    (temporary := tmp_path / "tmp").mkdir()
    process = subprocess.Popen(
        [sys.executable, many, "--target=cuda", "--json=-"],
        env=gpus.environment | {"TMPDIR": str(temporary)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    eventually(lambda: gpus.fates() if moment == "running" else list(temporary.glob("*/site")))
    process.send_signal(signal.SIGINT)
    stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, list(temporary.glob("bundle-*"))) == (130, [])
    assert "error" not in stderr.lower().partition("device")[0]
    assert moment == "unpacking" or Report.model_validate_json(stdout).state == "cancelled"


def test_another_python_is_told_which_one_it_needs(many, bare, tmp_path):
    with zipfile.ZipFile(many) as bundle, zipfile.ZipFile(tmp_path / "other.pyz", "w") as other:
        index = json.loads(bundle.read("index.json"))
        index["files"]["3.99"] = index["files"].pop(THIS_PYTHON)
        other.writestr("index.json", json.dumps(index))
        other.writestr("__main__.py", bundle.read("__main__.py"))
    refused = bare(tmp_path / "other.pyz")
    assert (refused.returncode, "It needs Python 3.99" in refused.stderr) == (3, True)


@pytest.mark.long
def test_its_verdicts_are_the_fleets_own_with_no_framework_there(fleet, run, bare, tmp_path):
    """TensorFlow's references, weights, state, benchmarks, crashes and failed compiles."""
    sources = (EXAMPLES / "quickstart.toml", CASES / "awkward.toml")
    for source in sources:
        fleet.bundle(bundle := tmp_path / "job.pyz", source, pythons=ONLY_THIS)
        status, at_home = bare(bundle).returncode, run(source)

        def verdicts(report):
            return [
                (r.label, r.outcome, r.step, r.as_expected, bool(r.timing)) for r in report.results
            ]

        assert verdicts(report_beside(bundle)) == verdicts(at_home)
        assert status == at_home.exit_status


@pytest.mark.long
def test_a_server_can_prepare_it_and_what_does_not_compile_can_be_skipped(bare, tmp_path):
    sources = (CASES / "undefined_value.mlir", CASES / "double.mlir")
    with Server(tmp_path / "home") as server, server.fleet() as fleet:
        bundle = tmp_path / "job.pyz"
        prepared = fleet.bundle(bundle, *sources, pythons=ONLY_THIS, only_compiled=True)
    assert [result.outcome for result in prepared.results] == ["error", "compiled"]
    assert bare(bundle).returncode == 0
    assert [result.outcome for result in report_beside(bundle).results] == ["skipped", "ran"]


@pytest.mark.parametrize(
    ("job", "said"),
    [
        (job_of(twice(64), target={"device": "cuda", "arch": "host"}), "Name an architecture"),
        (job_of(twice(64), target={"device": "vulkan"}), "as in --target vulkan:sm_80"),
        (job_of(adds(1.0), target={"toolchain": "3.11.0"}), "carries the installed"),
        (job_of(adds(1.0), target={"run": False}), "runs nothing"),
        (job_of(adds(1.0), {"benchmark": {"profile": True}}), "asks for a profile"),
        (CASES / "undefined_value.mlir", "nothing compiled"),
    ],
)
def test_a_job_that_it_cannot_carry_is_refused_and_no_file_is_touched(fleet, tmp_path, job, said):
    bundle = tmp_path / "job.pyz"
    last = b"".join(zipped([("the last one", [b""])]))
    bundle.write_bytes(last)
    with pytest.raises(RequestError, match=said):
        fleet.bundle(bundle, job, pythons=ONLY_THIS)
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(bundle, last)]


def test_the_bundle_checks_a_host_that_has_only_numpy_and_the_runtime(tmp_path):
    require(list(Path("/usr/share/vulkan/icd.d").glob("lvp*")), "mesa-vulkan-drivers")
    write_device_check(bundle := tmp_path / "check.pyz")
    assert bundle.stat().st_size < 50e6
    venv.create(tmp_path / "bare", symlinks=True)
    command = [tmp_path / "bare/bin/python", "-I", bundle]
    assert "pip install numpy" in subprocess.run(command, capture_output=True, text=True).stderr

    ours, site = (
        Path(sysconfig.get_path("purelib")),
        next(tmp_path.glob("bare/lib/*/site-packages")),
    )
    (site / "iree").mkdir()
    for pattern in ("numpy*", "iree_base_runtime*", "iree/_runtime*"):
        for path in ours.glob(pattern):
            (site / path.relative_to(ours)).symlink_to(path)
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked
    assert {"local-task", "vulkan"} <= set(re.findall(r"passed  ([\w-]+):", checked.stdout))


@pytest.mark.long
def test_it_carries_the_tensors_of_its_samples(fleet, bare, tmp_path):
    import tiny_models

    picture = tiny_models.pictures(tmp_path / "pictures")[0]
    job = job_of(tiny_models.vit(tmp_path / "vit"), {"image": picture})
    fleet.bundle(bundle := tmp_path / "job.pyz", job, pythons=ONLY_THIS)
    assert bare(bundle).returncode == 0
    assert [each.outcome for each in report_beside(bundle).results] == ["passed"]


@pytest.mark.long
def test_it_generates_text_with_no_framework(bare, cli, tmp_path):
    import tiny_models

    folder, prompt = tiny_models.decoder(tmp_path / "llama"), tiny_models.prompt(40)
    options = (f"--prompt={prompt}", "--benchmark", f"--python={THIS_PYTHON}")
    made = cli("devices", "bundle", "llama.pyz", folder, "--target=cpu", *options)
    assert made.returncode == 0, made.stderr
    ran = bare(tmp_path / "llama.pyz")
    assert ran.returncode == 0, ran.stdout
    (result,) = report_beside(tmp_path / "llama.pyz").results
    assert result.generation.text == tiny_models.own_text(folder, prompt, 32)
    assert result.generation.tokens_per_second > 0

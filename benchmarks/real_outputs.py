"""Run models, and save each output that IREE gave beside the one that it should have given.

python benchmarks/real_outputs.py FOLDER               # six whole networks, on two inputs each
python benchmarks/real_outputs.py FOLDER ARGUMENT...   # whatever `ireefleet run` takes

It prints each result's outcome. `planted_faults.py` reads the folder.
"""

import json
import pickle
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from ireefleet.base.settings import Settings
from ireefleet.store import Store
from ireefleet_jobs.protocol.running import VerifyRequest
from ireefleet_jobs.results.report import Report
from ireefleet_jobs.tensors.sources import IgnoredOutput
from ireefleet_jobs.tensors.types import TensorType

MINILM = "Xenova/all-MiniLM-L6-v2"


def tokens(seed):
    return {"random": "1x16xi64", "low": 1000, "high": 20000, "seed": seed}


def half_precision_minilm(folder):
    import onnx
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = onnx.load(hf_hub_download(MINILM, "onnx/model.onnx"))
    onnx.save(convert_float_to_float16(model), folder / "minilm_f16.onnx")
    return str(folder / "minilm_f16.onnx")


def write_job_of_networks(folder):
    def text(seed):
        return {"input_ids": tokens(seed)}

    def sentence(seed):
        return [tokens(seed), "1x16xi64=1", "1x16xi64=0"]

    def image(seed):
        return {"pixel_values": {"random": "1x3x224x224xf32", "seed": seed}}

    def speech(seed):
        sound = {"random": "1x80x3000xf32", "seed": seed}
        return {"input_features": sound, "decoder_input_ids": tokens(seed)}

    networks = {
        "hf:distilbert/distilbert-base-uncased": text,
        "hf:distilbert/distilgpt2": text,
        "hf:microsoft/resnet-50": image,
        "hf:openai/whisper-tiny": speech,
        f"hf:{MINILM}/onnx/model_quantized.onnx": sentence,
        half_precision_minilm(folder): sentence,
    }
    programs = [
        {"source": source, "case": [{"name": f"{n}", "inputs": inputs(n)} for n in (1, 2)]}
        for source, inputs in networks.items()
    ]
    (folder / "networks.json").write_text(json.dumps({"program": programs}))
    return str(folder / "networks.json")


def outputs_of(store, result):
    """For each output that was compared: what IREE gave, what is right, and its declaration."""
    work = store.records.work_behind(result.id)
    requests = [each.request for each in work if isinstance(each.request, VerifyRequest)]
    call = requests[0].execution.calls[0]
    return [
        (
            TensorType.parse(got.type).view(store.artifacts.read(got.artifact)),
            want.load(store.artifacts.open),
            declared.model_dump(),
        )
        for got, want, declared in zip(
            result.outputs, call.expect or (), call.function.outputs, strict=False
        )
        if not isinstance(want, IgnoredOutput)
    ]


def collect(folder, arguments, home):
    command = [sys.executable, "-m", "ireefleet", "run", *arguments, "--home", home]
    done = subprocess.run([*command, "--keep-outputs", "--json", "-"], stdout=subprocess.PIPE)
    if not done.stdout:
        sys.exit(done.returncode)
    folder.mkdir(parents=True, exist_ok=True)
    with closing(Store.open(Settings.resolve(home=home))) as store:
        for result in Report.model_validate_json(done.stdout).results:
            print(result.name, result.outcome, result.message[:300], *result.warnings, sep=" | ")
            if result.outputs and result.outcome in ("passed", "mismatch"):
                saved = {"outcome": result.outcome, "outputs": outputs_of(store, result)}
                name = re.sub(r"\W+", "_", result.name)
                (folder / f"{name}.pickle").write_bytes(pickle.dumps(saved))


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        for_run = sys.argv[2:] or [write_job_of_networks(Path(scratch))]
        collect(Path(sys.argv[1]), for_run, f"{scratch}/home")

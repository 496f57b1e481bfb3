"""Published models on real inputs, and what is shipped of them. Needs the extras `hf` and `onnx`.

PYTHONPATH=tests/helpers python benchmarks/shipping.py answers PHOTO SPEECH.wav MODEL...
PYTHONPATH=tests/helpers python benchmarks/shipping.py sentences
PYTHONPATH=tests/helpers python benchmarks/shipping.py folders MODEL...

answers    holds each model's answer to that of its own pipeline.
sentences  times quantized MiniLM against its f32 model through a server, beside one script.
folders    runs each model's shipped script with only the runtime, and measures its memory.
"""

import itertools
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from collections import Counter
from pathlib import Path

import numpy as np
from services import Server
from support import IREEFLEET, Cli, adds, eventually
from turns import TimedCommand, in_turns

from ireefleet_workers.base.software import installed_toolchain

SENTENCE = "Ada Lovelace wrote to Charles Babbage from Surrey about the Analytical Engine."
MINILM = "Xenova/all-MiniLM-L6-v2"
QUANTIZED, FULL = "onnx/model_quantized.onnx", "onnx/model.onnx"


def answers(folder, photo, speech, *names):
    import soundfile
    import soxr
    import transformers

    sound, rate = soundfile.read(speech, dtype="float32", always_2d=True)
    sound = soxr.resample(sound.mean(axis=1), rate, 16000)
    differences = 0
    for name in names:
        config = transformers.AutoConfig.from_pretrained(name)
        head = (config.architectures or [""])[0]
        if head.endswith("TokenClassification"):
            found = transformers.pipeline("ner", name, aggregation_strategy="simple")(SENTENCE)
            theirs = "; ".join(f"{each['entity_group']}: {each['word']}" for each in found)
            sample = f"--text={SENTENCE}"
        elif head.endswith("CTC"):
            theirs = transformers.pipeline("automatic-speech-recognition", name)(sound)["text"]
            sample = f"--audio={speech}"
        elif head.endswith("ObjectDetection"):
            found = Counter(
                e["label"] for e in transformers.pipeline("object-detection", name)(photo)
            )
            theirs = ", ".join(f"{count} × {label}" for label, count in sorted(found.items()))
            sample = f"--image={photo}"
        else:
            theirs = transformers.pipeline("image-classification", name)(photo)[0]["label"]
            sample = f"--image={photo}"
        (result,) = run(folder, f"hf:{name}", sample)["results"]
        print(name, result["outcome"], result["message"], result["answer"], f"pipeline: {theirs}")
        differences += result["answer"] != {"got": theirs, "expected": theirs}
    return differences


def run(folder, *arguments):
    cli = Cli(folder / "home", Path.cwd())
    return json.loads(cli.start("run", *arguments, "--json=-").communicate()[0])


def made_up_sentences(count):
    parts = (
        ("The old ferry", "A tired nurse", "My neighbour's dog", "Nobody", "The city council"),
        ("waited for", "complained about", "finally found", "never noticed", "paid for"),
        ("the rain", "a letter from Lisbon", "two tickets", "the broken lift in the east wing"),
        ("", " on Tuesday", " before the shops had opened", ", although it was far too late"),
    )
    every = [f"{a} {b} {c}{d}." for a, b, c, d in itertools.product(*parts)]
    return random.Random(0).sample(every, count)


def one_script(folder, texts):
    """The same work by hand: import, compile, and run both models on each sentence."""
    import iree.runtime as rt
    import onnxruntime
    import transformers
    from huggingface_hub import hf_hub_download

    mlir, module = folder / "model.mlir", folder / "model.vmfb"
    importer = Path(sys.executable).with_name("iree-import-onnx")
    source = hf_hub_download(MINILM, QUANTIZED)
    subprocess.run([importer, source, "--opset-version=17", "-o", mlir], check=True)
    target = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    target += ["--iree-llvmcpu-target-cpu=host"]
    subprocess.run([installed_toolchain().compiler, mlir, *target, "-o", module], check=True)
    loaded = rt.load_vm_flatbuffer_file(str(module), driver="local-task")
    function = loaded[next(n for n in loaded.vm_module.function_names if "$" not in n)]
    session = onnxruntime.InferenceSession(hf_hub_download(MINILM, FULL))
    tokenizer, worst = transformers.AutoTokenizer.from_pretrained(MINILM), 1.0
    for text in Path(texts).read_text().splitlines():
        encoded = tokenizer(text, return_tensors="np")
        inputs = {each.name: encoded[each.name] for each in session.get_inputs()}
        got, want = function(*inputs.values()).to_host()[0], session.run(None, inputs)[0][0]
        lengths = np.linalg.norm(got, axis=1) * np.linalg.norm(want, axis=1)
        worst = min(worst, ((got * want).sum(axis=1) / lengths).min())
    print(worst)


def sentences(folder):
    from huggingface_hub import hf_hub_download

    for name in (QUANTIZED, FULL, "tokenizer.json", "tokenizer_config.json", "config.json"):
        hf_hub_download(MINILM, name)
    (texts := folder / "sentences.txt").write_text("\n".join(made_up_sentences(200)))
    options = [f"--reference=hf:{MINILM}/{FULL}", f"--samples={texts}", "--dynamic"]
    command = [IREEFLEET, "run", f"hf:{MINILM}/{QUANTIZED}", *options, "--accept=cosine=0.8"]
    ratios = []
    for number in range(3):
        with Server(folder / f"home{number}") as server, server.fleet() as fleet:
            eventually(fleet.nodes)
            os.environ.update(IREEFLEET_SERVER=server.url, IREEFLEET_TOKEN=server.TOKEN)
            script = TimedCommand([sys.executable, __file__, "one_script", texts])
            ours = TimedCommand([*command, "--json=-"])
            for each in (script, ours):  # A server cannot be stopped for the other's turn.
                in_turns(each)
        report = json.loads(ours.output)
        ratios.append(ours.seconds / script.seconds)
        worst = min(each["metrics"]["cosine"] for each in report["results"] if each["sample"])
        print(f"{ours.seconds:.1f} s beside {script.seconds:.1f} s;", report["steps"]["compile"])
        print(f"The worst token's cosine is {worst:.3f}; the script's {float(script.output):.3f}")
        print(Counter(each["outcome"] for each in report["results"]), report["samples"], flush=True)
    print(f"{statistics.median(ratios):.2f}×, from {min(ratios):.2f} to {max(ratios):.2f}")


def folders(folder, *names):
    venv.create(folder / "bare", with_pip=True)
    python = folder / "bare/bin/python"
    runtime = f"iree-base-runtime=={installed_toolchain().version}"
    subprocess.run([python, "-m", "pip", "install", "-q", runtime], check=True)
    (folder / "empty.mlir").write_text(adds(1.0))
    run(folder, folder / "empty.mlir", f"--out={folder}/empty")
    empty = peak_of_the_tool(folder / "empty/empty.cpu.vmfb", "--input=2xf32=1")
    failures = 0
    for number, name in enumerate(names):
        out, start = folder / f"ship{number}", time.monotonic()
        results = run(folder, f"hf:{name}", "--dynamic", f"--out={out}")["results"]
        print(name, [r["outcome"] for r in results], f"{time.monotonic() - start:.0f} s")
        (path,) = out.glob("*.json")
        manifest = json.loads(path.read_text())
        script, weights = out / manifest["script"], out / manifest["weights"][0]["file"]
        passed = [each for each in results if each["run"]]
        for result in passed:
            repro = folder / f"repro{number}{result['id']}"
            Cli(folder / "home", folder)("repro", result["id"], f"--out={repro}")
            inputs = re.findall(r"--input=\S+", (repro / "repro.sh").read_text())
            options = [f"--parameters=model={weights}"]
            options += [each.replace("@", f"@{repro}/") for each in inputs]
            theirs = peak_of_the_tool(out / manifest["module"]["file"], *options) - empty
            ours = result["run"]["peak_memory"]
            print(f"  {result['case']}: {ours / 2**20:.1f} MiB, {ours / theirs:.2f}× the tool's")
        whole = subprocess.run([python, script]).returncode
        with weights.open("r+b") as file:
            file.seek(weights.stat().st_size // 2)
            file.write(b"damage")
        damaged = subprocess.run([python, script]).returncode
        print(f"  The script exits with {whole}, and with {damaged} on damaged weights", flush=True)
        failures += (whole, damaged) != (0, 1)
    return failures


def peak_of_the_tool(module, *options):
    """The most that `iree-run-module` has in memory. A small parent keeps ours out of the count."""
    tool = installed_toolchain().tool("iree-run-module")
    command = [tool, f"--module={module}", "--function=main", "--device=local-task", *options]
    timed = ["/usr/bin/time", "--format=%M", *command]
    said = subprocess.run(timed, capture_output=True, text=True, check=True).stderr
    return int(said.split()[-1]) << 10


if __name__ == "__main__":
    measures = {each.__name__: each for each in (answers, sentences, folders, one_script)}
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(bool(measures[sys.argv[1]](Path(scratch), *sys.argv[2:])))

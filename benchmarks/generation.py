"""How fast published models generate, and whether they write what their own `generate` does.

PYTHONPATH=tests/helpers python benchmarks/generation.py speed [DTYPE...]
PYTHONPATH=tests/helpers python benchmarks/generation.py texts SPEECH.wav
PYTHONPATH=tests/helpers python benchmarks/generation.py toy-llama FOLDER

speed      times a token in turns with `generate`, onnxruntime, and reading the weights once.
texts      holds four models' texts to those of transformers alone, and compiles them for CUDA.
toy-llama  gives the cross-entropy of iree-test-suites' toy Llama, from a job file.
"""

import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from support import Cli

from ireefleet import Fleet, JobSpec

DECODERS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT = "The capital of France is"
TOKENS, ROUNDS, CACHE = 12, 15, 128


def speed(folder, *dtypes):
    print("model dtype threads: ms a token, over the limit | the limit | first token | the others")
    for name in DECODERS:
        for dtype in dtypes or ("f32", "f16", "bf16"):
            with Fleet(home=folder / "home") as fleet:
                report = fleet.verify(f"hf:{name}", prompt=PROMPT, dtype=dtype, cache_length=CACHE)
            Cli(folder / "home", folder)("show", report.job, f"--out={dtype}")
            (result,) = report.results
            manifest = folder / dtype / f"{result.program}.cpu.json"
            for threads in (1, 2):  # A process fixes IREE's threads when it first opens a device.
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    print(pool.submit(_in_turns, name, dtype, threads, manifest).result())
            cache = sum(each["bytes"] for each in _rules_of(manifest)["buffers"])
            memory = result.run.peak_memory / (result.weights_size + cache)
            print(f"  peak memory: {memory:.2f}× the weights and the cache", flush=True)
    return 0


def _rules_of(manifest):
    from ireefleet_jobs.protocol.prompts import Decoding

    decoding = Decoding.model_validate(json.loads(manifest.read_text())["decoding"])
    return decoding.replace(end_tokens=()).for_a_runner()


def _in_turns(name, dtype, threads, manifest):
    import torch
    import transformers
    from iree._runtime_libs import _runtime as rt

    from ireefleet_workers.frontends.hf.loading import load_model
    from ireefleet_workers.frontends.hf.own_generate import OwnGenerate
    from ireefleet_workers.runner.execute import LoadedModule
    from ireefleet_workers.runner.generating import ModuleSteps
    from ireefleet_workers.runner.sampling import TokenSampler

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    rt.parse_flags(f"--task_topology_max_group_count={threads}")
    described = json.loads(manifest.read_text())
    weights = manifest.with_name(described["weights"][0]["file"])
    request = {"device": "local-task", "module": manifest.with_name(described["module"]["file"])}
    archive = {"scope": "model", "path": str(weights), "format": "irpa"}
    loaded = LoadedModule(request | {"parameters": [archive], "calls": []}, [])
    steps = ModuleSteps(loaded, _rules_of(manifest))
    prompt = np.array(transformers.AutoTokenizer.from_pretrained(name)(PROMPT)["input_ids"])
    published = Path(transformers.utils.cached_file(name, "config.json")).parent
    own = OwnGenerate(load_model(published, None, dtype, attention=None))
    ours = TokenSampler(lambda: (time.perf_counter() for _ in steps.generate(prompt, TOKENS)))
    theirs = TokenSampler(lambda: own.run(prompt, TOKENS, is_timed=True).moments)
    others = _ways_to_read(weights.stat().st_size)
    reads = list(others)
    if dtype == "f32":
        others["onnxruntime"] = _onnxruntime_step(published, len(prompt), threads)

    rounds = []
    for _ in range(ROUNDS):
        time.sleep(0.1)  # PyTorch's threads spin for a while after their work.
        began, inside = time.perf_counter(), steps.seconds_in_the_module
        times = {"token": ours.sample(0), "first": ours.first_token}
        times["loop"] = (time.perf_counter() - began) / (steps.seconds_in_the_module - inside) - 1
        times |= {key: _median_seconds(call) for key, call in others.items()}
        rounds.append(times | {"generate": theirs.sample(0), "its first": theirs.first_token})
    found = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
    limit = min(found[key] for key in reads)
    beside = ", ".join(
        f"{key} {1e3 * found[key]:.1f}"
        for key in ("generate", "its first", "onnxruntime")
        if key in found
    )
    return (
        f"{name} {dtype} {threads}: {1e3 * found['token']:.1f}, {found['token'] / limit:.2f}× | "
        f"{1e3 * limit:.1f} (a plain sum: {1e3 * found['sum']:.1f}) | {1e3 * found['first']:.0f} | "
        f"{beside}; our loop adds {found['loop']:.1%}"
    )


def _ways_to_read(size):
    """Which is the fastest depends on the machine and the threads, so the limit is the best."""
    import torch

    rows = torch.ones(size // 4 // (1024 * 768), 768, 1024).reshape(-1, 1024)
    ones, halves = torch.ones(768), rows.reshape(2, -1)
    return {
        "sum": rows.sum,
        "sums of rows": lambda: rows.sum(1),
        "two streams": lambda: halves[0] @ halves[1],
        "many streams": lambda: ones @ rows.reshape(768, -1),
    }


def _median_seconds(call):
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def _onnxruntime_step(published, length, threads):
    """Export one token after a prompt, with its keys and values as inputs and outputs."""
    import onnxruntime
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        published, dtype=torch.float32, attn_implementation="eager"
    )

    def cache_in(outputs):
        return next((k, v) for k, v in outputs.items() if isinstance(v, transformers.Cache))

    def flat(cache):
        return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, token, *past):
            cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
            return self.model(token, **{key: cache}, use_cache=True).logits, *flat(cache)

    with torch.no_grad(), tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        key, cache = cache_in(model(torch.ones((1, length), dtype=torch.int64), use_cache=True))
        inputs = (torch.ones((1, 1), dtype=torch.int64), *flat(cache))
        torch.onnx.export(Step().eval(), inputs, file.name, dynamo=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(file.name, options)
    pairs = zip(session.get_inputs(), inputs, strict=True)
    feed = {each.name: tensor.numpy() for each, tensor in pairs}
    return lambda: session.run(None, feed)


def texts(folder, speech):
    samples = dict.fromkeys(DECODERS, ("prompt", PROMPT))
    samples["google-t5/t5-small"] = "prompt", "translate English to German: The house is wonderful."
    samples["openai/whisper-tiny"] = "audio", speech
    differences = 0
    with Fleet(home=folder / "home") as fleet:
        for name, (kind, sample) in samples.items():
            targets = [{"device": "cpu"}, {"device": "cuda", "arch": "sm_80", "run": False}]
            targets += [{"device": "vulkan"}] if name == DECODERS[0] else []
            program = {"source": f"hf:{name}", "max_new_tokens": 32, "case": {kind: sample}}
            limits = {"run_timeout": "10m"}
            report = fleet.submit(JobSpec(target=targets, program=program, limits=limits)).wait()
            own = _own_text(name, kind, sample)
            for each in report.results:
                is_same = each.generation.text == own if each.generation else None
                differences += is_same is False or not each.as_expected
                print(name, each.target, each.outcome, f"same text: {is_same}", each.summary)
            print(f"  {own!r}", flush=True)
    return differences


def _own_text(name, kind, sample):
    import soundfile
    import soxr
    import torch
    import transformers

    (architecture,) = transformers.AutoConfig.from_pretrained(name).architectures
    model = getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if kind == "audio":
        sound, rate = soundfile.read(sample, dtype="float32")
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        inputs = extractor(
            soxr.resample(sound, rate, 16000), sampling_rate=16000, return_tensors="pt"
        )
    elif tokenizer.chat_template:
        chat = [{"role": "user", "content": sample}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(sample, return_tensors="pt")
    (sequence,) = model.generate(**inputs, max_new_tokens=32, do_sample=False)
    lead = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return tokenizer.decode(sequence[lead:], skip_special_tokens=True)


def toy_llama(folder, files):
    """The suite's own test feeds these tokens one by one, and wants 0.582 within 1%."""
    tokens = [0, 208, 214, 29, 19, 86, 176, 120, 120, 80, 120, 208, 37, 157, 191, 137]
    files = Path(files).absolute()
    job = f"""
        keep_outputs = true
        [[program]]
        source = "{files}/toy_llama.mlir"
        parameters = {{ model = "{files}/toy_llama.irpa" }}
        [[program.case]]
        buffers = {{ cache = "128x24576xf16=0" }}
        [[program.case.calls]]
        function = "prefill_bs1"
        inputs = ["1x32xi64=0", "1xi64=1", "1x1xi64=1", {{ buffer = "cache" }}]
    """
    for position, token in list(enumerate(tokens))[1:-1]:
        own = f'"1x1xi64={token}", "1xi64={position + 1}", "1xi64={position}", "1x1xi64=1"'
        job += f"""
        [[program.case.calls]]
        function = "decode_bs1"
        inputs = [{own}, {{ buffer = "cache" }}]
        """
    (folder / "job.toml").write_text(job)
    with Fleet(home=folder / "home") as fleet:
        (result,) = fleet.submit(folder / "job.toml").wait().raise_for_status().results
        logits = np.array([each[0, 0] for each in result.arrays], np.float64)
    chosen = logits[range(len(logits)), tokens[1:]]
    entropy = float(np.mean(np.log(np.exp(logits).sum(axis=1)) - chosen))
    print(f"cross-entropy: {entropy:.4f}")
    return abs(entropy / 0.582 - 1) > 0.01


if __name__ == "__main__":
    benchmarks = {"speed": speed, "texts": texts, "toy-llama": toy_llama}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(int(benchmarks[sys.argv[1]](Path(scratch), *sys.argv[2:])))

"""Generating text, with tiny random models."""

import json
import subprocess
import sys

import pytest
import tiny_models
import transformers
from support import CASES, ROOT, only, repeat
from tiny_models import own_text, prompt

from ireefleet import Fleet, JobSpec, RequestError, SpecError

PAST_TWO_CHUNKS = prompt(70)


def generating(folder, *prompts, target=None, **keys):
    cases = [{"name": f"p{index}", "prompt": each} for index, each in enumerate(prompts)]
    program = {"source": str(folder), "max_new_tokens": 12, "case": cases} | keys
    return JobSpec(program=[program], target=target or [])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_models.decoder(tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="module")
def checked(run, llama):
    """The last prompt that fits ends in a chunk which must start early to stay in the cache."""
    prompts = (prompt(1), PAST_TWO_CHUNKS, prompt(76), prompt(77))
    return run(generating(llama, *prompts, cache_length=88))


def test_module_writes_the_text_of_the_models_own_generate(checked, llama):
    for result, length in zip(checked.results, (1, 70, 76), strict=False):
        found = result.generation
        assert result.outcome == "passed", result.message
        assert found.text == found.reference_text == own_text(llama, prompt(length), 12)
        assert (found.tokens, found.agreement, found.first_difference) == (12, 1, None)
        assert len(set(found.text.split())) > 3
    assert "--iree-opt-level=O2" in checked.results[0].generation.flags
    assert checked.steps["compile"].ran == 1


def test_prompt_that_is_one_token_too_long_fails_alone(checked):
    too_long = checked.results[-1]
    assert (too_long.outcome, too_long.step) == ("error", "prepare")
    assert "take 89, and the cache holds 88. Raise --cache-length" in too_long.message


def test_both_times_are_taken_beside_the_framework_and_kept_in_history(fleet, run, checked, llama):
    spec = generating(
        llama, PAST_TWO_CHUNKS, cache_length=88, benchmark={"time": 0.1}, name="timed"
    )
    result = only(run(spec))
    timing, found = result.timing, result.generation
    assert found.tokens_per_second == pytest.approx(1e3 / timing.median_ms)
    assert found.first_token_ms == timing.first_token.median_ms
    assert found.reference_tokens_per_second > 0
    assert timing.first_token.reference_ms > 0
    parts = [series.method.rpartition(", for ")[2] for series in fleet.history("timed")]
    assert sorted(parts) == ["a token", "the first token"]


def test_shipped_script_checks_itself_and_generates(fleet_cli, checked, llama, tmp_path):
    fleet_cli("show", checked.job, "--out=shipped")
    script = [sys.executable, tmp_path / "shipped/llama.cpu.py"]

    def call(*arguments):
        return subprocess.run([*script, *arguments], capture_output=True, text=True, check=False)

    assert call().stdout == "The outputs are right.\n"
    written = call(prompt(40), "--max-new-tokens=9")
    assert written.stdout.strip() == own_text(llama, prompt(40), 9)
    refused = call(prompt(80))
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "the cache holds 88" in refused.stderr


def test_compiled_module_generates_in_this_process(fleet, checked, llama):
    module = fleet.compile(llama, task="text-generation", cache_length=88)
    for text in (PAST_TWO_CHUNKS, prompt(3)):
        assert module.generate(text, max_new_tokens=9) == own_text(llama, text, 9)
    with pytest.raises(RequestError, match="the cache holds 88"):
        module.generate(PAST_TWO_CHUNKS)
    with pytest.raises(SpecError, match="empty"):
        module.generate(" ")


def test_encoder_and_decoder_write_their_own_text(run, tmp_path):
    folder = tiny_models.t5(tmp_path / "t5")
    report = run(generating(folder, prompt(5), prompt(40), task="text-generation"))
    for result, length in zip(report.results, (5, 40), strict=True):
        assert result.outcome == "passed", result.message
        assert result.generation.text == own_text(folder, prompt(length), 12)


def test_chat_template_end_token_and_penalty_are_the_models_own(run, checked, llama, tmp_path):
    folder = tiny_models.decoder(tmp_path / "llama")
    (folder / "chat_template.jinja").write_text("w7 {{ messages[0].content }} w8")
    settings = {"repetition_penalty": 1.5, "suppress_tokens": [5, 6], "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    words = own_text(folder, "w7 w20 w8", 12).split()
    settings |= {"eos_token_id": [1, tiny_models.VOCABULARY.index(words[5])], "num_beams": 4}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    result = only(run(generating(folder, "w20", cache_length=88)))
    assert result.outcome == "passed", result.message
    assert result.generation.text.split() == words[: words.index(words[5]) + 1]
    assert result.warnings == ["It generates greedily, without the model's own num_beams."]


@pytest.mark.parametrize(
    ("model_type", "settings", "why"),
    [
        ("mamba", {}, "is not made of keys and values alone"),
        (
            "gpt_neo",
            {"attention_types": [[["global", "local"], 1]], "window_size": 6},
            "from those of its own `generate`",
        ),
    ],
)
def test_model_that_our_cache_cannot_serve_is_our_limit(run, tmp_path, model_type, settings, why):
    folder = tiny_models.decoder(tmp_path / model_type, model_type, **settings)
    report = run(generating(folder, PAST_TWO_CHUNKS))
    result = only(report)
    assert (result.code, result.owner, result.step) == ("unsupported", "ireefleet", "import")
    assert why in result.message
    assert "compile" not in report.steps


@pytest.mark.long
@pytest.mark.parametrize("model_type", tiny_models.DECODERS)
def test_architecture_generates_past_a_chunk_and_its_window(run, llama, tmp_path, model_type):
    """The tokenizer is named, since for some types transformers would load one of its own kind."""
    folder = tiny_models.decoder(tmp_path / model_type, model_type)
    result = only(run(generating(folder, PAST_TWO_CHUNKS, preprocessor=llama)))
    assert result.outcome == "passed", result.message
    assert "arranged for a CPU" in result.route
    assert result.generation.text == own_text(folder, PAST_TWO_CHUNKS, 12)


@pytest.mark.long
def test_vulkan_generates_and_cuda_compiles(run, vulkan, llama):
    targets = [{"device": "vulkan"}, {"device": "cuda", "run": False}]
    on_vulkan, for_cuda = run(generating(llama, PAST_TWO_CHUNKS, target=targets)).results
    assert (on_vulkan.outcome, for_cuda.outcome) == ("passed", "compiled"), on_vulkan.message
    assert on_vulkan.generation.flags == []


@pytest.mark.parametrize("dtype", ["bf16", pytest.param("f16", marks=pytest.mark.long)])
def test_half_precision_passes_within_what_pytorch_loses(run, llama, dtype):
    result = only(run(generating(llama, PAST_TWO_CHUNKS, dtype=dtype)))
    assert result.outcome == "passed", result.message
    assert result.generation.reference_text == own_text(llama, PAST_TWO_CHUNKS, 12)
    (warning,) = result.warnings
    assert f"PyTorch's own error in {dtype}" in warning


@pytest.fixture
def faulty_fleet(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/helpers/planted_caches"))
    with Fleet(home=tmp_path / "home", executor="local") as fleet:
        yield fleet


@pytest.mark.parametrize("dtype", ["f32", pytest.param("bf16", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("fault", "first_wrong", "on_a_short_prompt"),
    [
        pytest.param("one-off", "call 2 (prefill)", "mismatch", marks=pytest.mark.long),
        ("stale", "call 5 (decode), which chooses new token 3", "mismatch"),
        pytest.param("mask", "call 2 (prefill)", "passed", marks=pytest.mark.long),
    ],
)
def test_planted_fault_is_caught_at_its_step(
    faulty_fleet, tmp_path, fault, first_wrong, on_a_short_prompt, dtype
):
    folder = tiny_models.decoder(tmp_path / fault, planted=fault)
    spec = generating(folder, PAST_TWO_CHUNKS, prompt(5), dtype=dtype)
    long, short = faulty_fleet.submit(spec).wait().results
    assert (long.outcome, short.outcome) == ("mismatch", on_a_short_prompt), long.message
    step = first_wrong if dtype == "f32" else "call"  # In bf16, it may take a step more to show.
    assert long.message.startswith(f"The logits are first wrong at {step}")
    repeated = repeat(faulty_fleet, long)
    assert (repeated.returncode, "[FAILED]" in repeated.stdout) == (1, True), repeated.stderr


@pytest.mark.long
def test_explain_finds_the_step_and_the_operation(fleet, run, llama):
    spec = CASES / "explain/swaps_a_sine.pdl.mlir"
    flags = [f"--iree-preprocessing-pdl-spec-filename={spec}"]
    result = only(run(generating(llama, prompt(5), flags=flags)))
    assert result.outcome == "mismatch", result.message
    (found,) = fleet.explain(result.id).explanations
    assert found.step == "call 1 (prefill), which chooses new token 1"
    assert (found.ops, found.confirmed) == ("aten.sin.default", True)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_any_model_runs_at_half_precision(run, tmp_path, dtype):
    folder = tiny_models.decoder(tmp_path / "gpt2", "gpt2", initializer_range=0.1)
    result = only(run(JobSpec(program={"source": folder, "dtype": dtype})))
    assert (result.outcome, f"in {dtype}, without a cache" in result.route) == ("passed", True)


@pytest.mark.long
def test_norm_whose_squares_overflow_f16_is_computed_as_pytorch_does(run, tmp_path):
    folder = tiny_models.decoder(tmp_path / "gpt2", "gpt2", initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.transformer.wpe.weight.data *= 5000
    model.save_pretrained(folder)
    result = only(run(generating(folder, prompt(5), dtype="f16")))
    assert result.outcome == "passed", result.message


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"dynamic": True}, "serves every prompt that fits"),
        ({"reference": {"target": "cpu"}}, "own `generate`"),
        ({"benchmark": {"mode": "streamed"}}, "cannot be streamed"),
        ({"case": [{"prompt": "w5"}, {"inputs": "1x2xi64=1"}]}, "has only a prompt"),
        ({"case": [{"prompt": " "}]}, "empty"),
        ({"dtype": "int8"}, "Write f32, f16 or bf16"),
    ],
)
def test_what_cannot_go_with_a_prompt_is_refused_at_submission(fleet, llama, keys, said):
    with pytest.raises(SpecError, match=said):
        fleet.submit(generating(llama, "w5", **keys))

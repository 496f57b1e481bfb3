"""Our tensors and our answers, held to those of the pipelines of transformers. IREE has no part."""

import io

import numpy as np
import pytest
import soundfile
import tiny_models
import torch
import transformers

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.base.value import digest_of
from ireefleet_jobs.resolve.job import Sample, SampleFile
from ireefleet_jobs.tensors.signatures import Argument
from ireefleet_workers.frontends.hf.answers import AnswerReader
from ireefleet_workers.frontends.hf.examples import example_inputs
from ireefleet_workers.frontends.hf.loading import load_model
from ireefleet_workers.frontends.hf.preprocessor import Preprocessor

TEXT = "Anna lives in Paris. The cats sat on the mat."


def prepared(folder, arguments=None, image=None, audio=None, **texts):
    files = {"image": image, "audio": audio}
    files = {kind: content for kind, content in files.items() if content is not None}
    named = {kind: SampleFile(name=kind, digest=digest_of(each)) for kind, each in files.items()}
    sample = Sample(**texts, **named)
    return Preprocessor(folder, None).tensors_of(sample, list(files.values()), arguments)


def outputs_for(folder, arrays):
    with torch.no_grad():
        made = load_model(folder, None)({k: torch.tensor(v) for k, v in arrays.items()})
    return {name: each.numpy() for name, each in made.items()}


def answer(folder, text=None, context=None, **files):
    outputs = outputs_for(folder, prepared(folder, text=text, context=context, **files).arrays)
    preprocessor = Preprocessor(folder, None)
    return AnswerReader(preprocessor, text, context, outputs).read(preprocessor.task)


def test_the_label_is_the_pipelines(tmp_path):
    folder = tiny_models.bert(tmp_path, "SequenceClassification", "abcdefg")
    texts = [TEXT, "who?", "the mat", "cats"]
    theirs = [each["label"] for each in transformers.pipeline("text-classification", folder)(texts)]
    assert [answer(folder, each) for each in texts] == theirs and len(set(theirs)) > 1


def test_the_entities_are_the_pipelines(tmp_path):
    folder = tiny_models.bert(tmp_path, "TokenClassification", ["O", "B-PER", "I-PER", "I-LOC"])
    found = transformers.pipeline("ner", folder, aggregation_strategy="simple")(TEXT)
    assert answer(folder, TEXT) == "; ".join(f"{e['entity_group']}: {e['word']}" for e in found)


def test_the_masked_word_is_the_pipelines(tmp_path):
    folder, text = tiny_models.bert(tmp_path, "MaskedLM"), "the [MASK] sat."
    assert answer(folder, text) == transformers.pipeline("fill-mask", folder)(text)[0]["token_str"]


def test_a_span_lies_in_the_context_and_ends_after_it_starts(tmp_path):
    folder = tiny_models.bert(tmp_path, "QuestionAnswering")
    #         [CLS] who ? [SEP] anna lives in paris [SEP]
    starts = [[9, 9, 9, 9, 0, 2, 0, 3, 9]]
    ends = [[9, 9, 9, 9, 3, 0, 2.5, 0, 9]]
    outputs = {"start_logits": np.array(starts), "end_logits": np.array(ends)}
    preprocessor = Preprocessor(folder, None)
    reader = AnswerReader(preprocessor, "Who?", "Anna Lives in Paris", outputs)
    assert reader.read(preprocessor.task) == "Lives in"


def test_pictures_as_people_save_them_give_the_pipelines_scores(tmp_path):
    folder = tiny_models.vit(tmp_path / "vit")
    pipeline = transformers.pipeline("image-classification", folder, function_to_apply="none")
    for path in tiny_models.pictures(tmp_path / "pictures"):
        logits = outputs_for(folder, prepared(folder, image=path.read_bytes()).arrays)["logits"]
        best = pipeline(str(path))[0]
        assert logits.max() == pytest.approx(best["score"], abs=1e-5), path.name
        assert answer(folder, image=path.read_bytes()) == best["label"]


def test_stereo_at_another_rate_is_heard_as_mono_at_the_models(tmp_path):
    def tone(pitch, rate):
        seconds = np.arange(rate) / rate
        return (0.4 * np.sin(2 * np.pi * pitch * seconds) * np.hanning(rate)).astype("f4")

    folder, file = tiny_models.wav2vec2(tmp_path / "model"), io.BytesIO()
    soundfile.write(file, np.stack([tone(440, 44100), tone(97, 44100)], 1), 44100, format="WAV")
    mono = (tone(440, 16000) + tone(97, 16000)) / 2
    pipeline = transformers.pipeline("automatic-speech-recognition", folder)
    theirs = pipeline.feature_extractor(mono, sampling_rate=16000)["input_values"][0]
    ours = prepared(folder, audio=file.getvalue()).arrays["input_values"][0]
    assert np.abs(ours - theirs).max() < 0.01 < np.abs(theirs).max()

    soundfile.write(file := io.BytesIO(), mono, 16000, "FLOAT", format="WAV")
    assert answer(folder, audio=file.getvalue()) == pipeline(mono)["text"] != ""


def test_a_text_is_cut_or_padded_to_what_the_model_takes(tmp_path):
    folder = tiny_models.bert(tmp_path, "SequenceClassification")
    long = prepared(folder, text="cat " * 100)
    assert (long.arrays["input_ids"].shape, "32 tokens" in long.warnings[0]) == ((1, 32), True)
    fixed = [Argument(name=name, type="1x6xi32") for name in ("attention_mask", "input_ids")]
    short = prepared(folder, fixed, text="the cat")
    assert [each.tolist() for each in short.arrays.values()] == [
        [[1, 1, 1, 1, 0, 0]],
        [[2, 5, 6, 3, 0, 0]],
    ]


@pytest.mark.parametrize(
    ("model", "sample", "said"),
    [
        ("vit", {"image": b"<html>"}, "no picture of a known kind"),
        ("vit", {"image": b"P5 1 1 65535 \x80\x00"}, "would turn white"),
        ("vit", {"text": "a cat"}, "no tokenizer"),
        ("vit", {"audio": b"RIFF"}, "takes no sound"),
        ("wav2vec2", {"audio": b"RIFF"}, "Save it as WAV"),
    ],
)
def test_a_sample_that_cannot_be_used_gets_its_reason(tmp_path, model, sample, said):
    with pytest.raises(InputError, match=said):
        prepared(getattr(tiny_models, model)(tmp_path / model), **sample)


def test_a_language_model_that_sees_gets_a_token_for_each_patch(tmp_path):
    folder = tiny_models.llava(tmp_path / "llava")
    picture = tiny_models.pictures(tmp_path / "pictures")[0].read_bytes()
    examples = example_inputs(load_model(folder, None).model, folder)
    made_up = {name: each.load(None) for name, each in examples.items()}
    for arrays in (made_up, prepared(folder, text="who?", image=picture).arrays):
        assert (arrays["input_ids"] == tiny_models.WORDS.index("<image>")).sum() == 4
        assert arrays["pixel_values"].shape == (1, 3, 16, 16)
        assert np.isfinite(outputs_for(folder, arrays)["logits"]).all()


@pytest.mark.parametrize(
    ("kind", "most"), [("Bert", 20), ("Roberta", 18), ("GPT2", 20), ("Llama", None)]
)
def test_a_table_of_positions_limits_the_length(tmp_path, kind, most):
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=50, max_position_embeddings=20, **tiny_models.SIZES
    )
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    assert load_model(tmp_path, None).most_tokens == most

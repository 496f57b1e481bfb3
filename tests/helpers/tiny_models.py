"""Hugging Face models with random weights, saved with their tokenizers and processors."""

import json
import string

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "on", "mat", "##s"]
WORDS += ["who", "in", "paris", "anna", "lives", ".", "?", "<image>"]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1, "initializer_range": 0.5}


def _tokenizer(**more):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    return transformers.BertTokenizer(vocab=vocabulary, model_max_length=32, **more)


def _saved(folder, kind, config, *parts):
    torch.manual_seed(1)
    for each in (kind(config), *parts):
        each.save_pretrained(folder)
    return folder


def bert(folder, head, labels=("no", "yes")):
    names = dict(enumerate(labels))
    config = transformers.BertConfig(
        vocab_size=len(WORDS), max_position_embeddings=32, id2label=names, **SIZES
    )
    return _saved(folder, getattr(transformers, f"BertFor{head}"), config, _tokenizer())


def vit(folder):
    names = dict(enumerate(string.ascii_lowercase))
    config = transformers.ViTConfig(image_size=16, patch_size=8, id2label=names, **SIZES)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    return _saved(folder, transformers.ViTForImageClassification, config, processor)


def wav2vec2(folder):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDE"]
    folder.mkdir()
    (folder / "vocab.json").write_text(json.dumps({each: n for n, each in enumerate(letters)}))
    convolutions = {"conv_dim": (8,), "conv_kernel": (400,), "conv_stride": (320,)}
    config = transformers.Wav2Vec2Config(vocab_size=len(letters), **convolutions, **SIZES)
    processor = transformers.Wav2Vec2Processor(
        transformers.Wav2Vec2FeatureExtractor(),
        transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json"),
    )
    return _saved(folder, transformers.Wav2Vec2ForCTC, config, processor)


def llava(folder):
    """Its processor saves the picture's settings in `processor_config.json` alone."""
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=8, **SIZES),
        text_config=transformers.LlamaConfig(vocab_size=len(WORDS), **SIZES),
        image_token_index=WORDS.index("<image>"),
        vision_feature_layer=-1,
    )
    side = {"height": 16, "width": 16}
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=side),
        _tokenizer(additional_special_tokens=["<image>"]),
        patch_size=8,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
    )
    return _saved(folder, transformers.LlavaForConditionalGeneration, config, processor)


def pictures(folder):
    """Write pictures as cameras and editors save them, and give their paths."""
    folder.mkdir(exist_ok=True)
    pixels = np.random.default_rng(0).integers(0, 256, (6, 10, 4), np.uint8)
    picture = Image.fromarray(pixels).resize((40, 24))
    turned = Image.Exif()
    turned[0x0112] = 6
    picture.convert("RGB").save(folder / "turned.jpg", exif=turned)
    picture.save(folder / "alpha.png")
    picture.convert("L").save(folder / "grey.png")
    picture.convert("P").save(folder / "palette.gif")
    picture.convert("CMYK").save(folder / "print.JPEG")
    return sorted(folder.iterdir())


VOCABULARY = [*WORDS[:5], *(f"w{index}" for index in range(5, 100))]
DECODER_SIZES = {"vocab_size": len(VOCABULARY), "hidden_size": 32, "num_hidden_layers": 2}
DECODER_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 128}
DECODER_SIZES |= {"initializer_range": 0.2, "tie_word_embeddings": False}
DECODER_SIZES |= {"bos_token_id": 2, "eos_token_id": None, "pad_token_id": 0}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
DECODERS = {
    "llama": _GROUPED,
    "gpt2": {"tie_word_embeddings": True, "initializer_range": 0.5},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 8},
    "phi": {"intermediate_size": 48},
    "phi3": _GROUPED,
    "gpt_neox": {"intermediate_size": 48, "rotary_pct": 0.5},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "bloom": {},
    "gemma2": _GROUPED | {"head_dim": 8, "sliding_window": 6},
    "gemma3_text": _GROUPED | {"head_dim": 8, "sliding_window": 6},
    "mistral": _GROUPED | {"sliding_window": 6},
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "falcon": {},
    "gptj": {"rotary_dim": 4},
    "olmo2": _GROUPED,
}
"""By their types in transformers, with what their configs need beside the usual sizes."""


def generating_tokenizer():
    vocabulary = {word: index for index, word in enumerate(VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")


def decoder(folder, model_type="llama", **more):
    settings = DECODER_SIZES | DECODERS.get(model_type, {}) | more
    config = transformers.AutoConfig.for_model(model_type, **settings)
    kind = transformers.AutoModelForCausalLM.from_config
    return _saved(folder, kind, config, generating_tokenizer())


def t5(folder):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=len(VOCABULARY), decoder_start_token_id=0, initializer_factor=3.0, **sizes
    )
    return _saved(folder, transformers.T5ForConditionalGeneration, config, generating_tokenizer())


def prompt(length):
    return " ".join(np.random.default_rng(length).choice(VOCABULARY[5:], length))


def own_text(folder, text, max_new_tokens):
    """Generate as the manual of transformers shows, with nothing of ireefleet's."""
    tokenizer = generating_tokenizer()
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder)
    tokens = torch.tensor([tokenizer(text)["input_ids"]])
    (sequence,) = model.generate(tokens, max_new_tokens=max_new_tokens, do_sample=False)
    lead = 1 if config.is_encoder_decoder else tokens.shape[1]
    return tokenizer.decode(sequence[lead:], skip_special_tokens=True)

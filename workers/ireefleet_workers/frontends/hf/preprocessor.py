"""Turn a text, a picture or a sound into tensors, with a model's own tokenizer or processor."""

import inspect
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.protocol.prompts import PROMPT
from ireefleet_jobs.protocol.samples import PromptLimits
from ireefleet_jobs.resolve.job import Sample
from ireefleet_jobs.spec.frontends import HUB_CONFIG
from ireefleet_jobs.spec.samples import CONFIG_OF_THE_GENERATOR, ModelTask, is_tokenizer_file
from ireefleet_jobs.tensors.signatures import Argument
from ireefleet_jobs.tensors.types import Array, as_array, dtype_of
from ireefleet_workers.frontends.hf.examples import decoder_tokens, has_processor
from ireefleet_workers.frontends.hf.loading import class_of, lacking_package
from ireefleet_workers.frontends.hf.tasks import task_of

_NO_LIMIT = 1 << 24
"""A tokenizer with no limit of its own states a far greater one."""


@dataclass
class Tensors:
    """What was made of one sample. The model's main input comes first."""

    arrays: dict[str, Array] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Preprocessor:
    """Loads each part when a sample first needs it. Raises `InputError` about one sample."""

    def __init__(self, folder: Path, stated_task: ModelTask | None) -> None:
        self._folder = folder
        self._stated_task = stated_task

    @cached_property
    def config(self) -> Any:
        if (self._folder / CONFIG_OF_THE_GENERATOR).exists():
            return self._load(transformers.AutoConfig, CONFIG_OF_THE_GENERATOR)
        has_one = (self._folder / HUB_CONFIG).exists()
        return self._load(transformers.AutoConfig) if has_one else transformers.PreTrainedConfig()

    @cached_property
    def task(self) -> ModelTask | None:
        """Give the task, if its outputs can be put in words."""
        task = self._stated_task or task_of(self._model_class)
        if self._stated_task is None and task and self._has_encoder:
            task = None if task is ModelTask.FILL_MASK else task
        return None if task is ModelTask.FEATURE_EXTRACTION else task

    @cached_property
    def has_tokenizer(self) -> bool:
        """With no vocabulary, transformers would make an empty tokenizer and not complain."""
        return any(is_tokenizer_file(path.name) for path in self._folder.iterdir())

    @cached_property
    def tokenizer(self) -> Any:
        if not self.has_tokenizer:
            raise InputError(_lacking("tokenizer", "text"))
        return self._load(transformers.AutoTokenizer)

    def tensors_of(
        self, sample: Sample, files: Sequence[bytes], inputs: Sequence[Argument] | None
    ) -> Tensors:
        """Prepare a sample, whose files have these contents, for a function with these inputs."""
        contents = dict(zip(sample.files, files, strict=True))
        image = _read_image(contents[sample.image]) if sample.image else None
        made = Tensors()
        if image and getattr(self.config, "image_token_id", None) is not None:
            made.arrays |= _as_arrays(self._with_image_tokens(sample.text or "", image))
        else:
            if image:
                made.arrays |= _as_arrays(self._image_processor(image, return_tensors="pt"))
            if sample.text:
                self._add_tokens(made, sample, _fixed_length(inputs or ()))
        if sample.audio:
            self._add_sound(made, contents[sample.audio])
        if self._has_encoder and not self.task:
            made.arrays["decoder_input_ids"] = decoder_tokens(self.config)
        made.arrays = self._taken(made.arrays) if inputs is None else _fitted(made.arrays, inputs)
        return made

    def prompt_of(self, sample: Sample, files: Sequence[bytes]) -> Tensors:
        """Prepare a sample for a model that generates, as one tensor. No prompt is ever cut."""
        made = Tensors()
        if len(sample.files) + bool(sample.text) != 1 or (files and not self._has_encoder):
            raise InputError(
                "a model generates from one text, or with an encoder from one sound or picture. "
                "Give just that, or check a single pass with --text."
            )
        if sample.audio:
            self._add_sound(made, files[0])
        elif sample.image:
            made.arrays |= _as_arrays(
                self._image_processor(_read_image(files[0]), return_tensors="pt")
            )
        elif self._has_encoder and (self._takes_sound or has_processor(self._folder)):
            raise InputError("this model's encoder takes no text. Give --audio or --image.")
        else:
            made.arrays["tokens"] = self._tokens_of_a_prompt(sample.text or "")
        return Tensors({PROMPT: next(iter(made.arrays.values()))}, made.warnings)

    @property
    def prompt_limits(self) -> PromptLimits:
        def positions(config: Any, own_key: str) -> int | None:
            stated = getattr(config, own_key, None) or getattr(config, "max_position_embeddings", 0)
            return int(stated) if stated and stated > 0 else None

        return PromptLimits(
            has_encoder=self._has_encoder,
            most_positions=positions(
                self.config.get_text_config(decoder=True), "max_target_positions"
            ),
            most_source_tokens=positions(self.config, "max_source_positions"),
        )

    def text_of(self, tokens: Iterable[int]) -> str:
        """Write generated tokens as text, without such special ones as the end token."""
        return str(self.tokenizer.decode([int(each) for each in tokens], skip_special_tokens=True))

    def encode(self, text: str, context: str | None, length: int, **options: Any) -> Any:
        """Tokenize a text, and cut it to a length."""
        return self.tokenizer(text, context, truncation=True, max_length=length, **options)

    @property
    def _has_encoder(self) -> bool:
        return bool(getattr(self.config, "is_encoder_decoder", False))

    @cached_property
    def _model_class(self) -> Any:
        return class_of(self._folder) if (self._folder / HUB_CONFIG).exists() else None

    @cached_property
    def _image_processor(self) -> Any:
        is_timms = hasattr(self.config, "pretrained_cfg")  # Its config has the settings.
        if not (has_processor(self._folder) or is_timms) or self._takes_sound:
            raise InputError(_lacking("image processor", "picture"))
        return self._load(transformers.AutoImageProcessor)

    @cached_property
    def _extractor(self) -> Any:
        if not has_processor(self._folder) or not self._takes_sound:
            raise InputError(_lacking("feature extractor", "sound"))
        return self._load(transformers.AutoFeatureExtractor)

    @property
    def _takes_sound(self) -> bool:
        configs = self._folder.glob("*processor_config.json")
        return any(b'"sampling_rate"' in path.read_bytes() for path in configs)

    @cached_property
    def _processor(self) -> Any:
        return self._load(transformers.AutoProcessor)

    def _load(self, kind: Any, file: str = "") -> Any:
        try:
            return kind.from_pretrained(
                self._folder / file, local_files_only=True, trust_remote_code=False
            )
        except MemoryError:
            raise
        except ImportError as error:
            raise lacking_package(error) from None
        except Exception as error:
            said = str(error).strip().partition("\n")[0].replace(str(self._folder), "its folder")
            raise InputError(
                f"transformers cannot load the preprocessor with {kind.__name__}: {said} Name "
                "another with --preprocessor."
            ) from None

    def _add_sound(self, made: Tensors, content: bytes) -> None:
        rate = self._extractor.sampling_rate
        sound = _read_sound(content, rate)
        if len(sound) > (most := getattr(self._extractor, "n_samples", len(sound))):
            made.warnings.append(
                f"Its sound was cut to the {most / rate:g} s that the model takes."
            )
        made.arrays |= _as_arrays(self._extractor(sound, sampling_rate=rate, return_tensors="np"))

    def _tokens_of_a_prompt(self, text: str) -> Array:
        tokenizer = self.tokenizer
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            encoded = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_dict=True
            )
        else:
            encoded = tokenizer(text, verbose=False)
        tokens = np.array(encoded["input_ids"], np.int64)
        if not tokens.size:
            raise InputError("the tokenizer makes no token of it. Write another prompt.")
        known = getattr(self.config.get_text_config(), "vocab_size", None)
        if known and tokens.max() >= known:
            raise InputError(
                f"it has token {tokens.max()}, and the model knows only {known:,}. Name the "
                "--preprocessor that fits the model."
            )
        return tokens

    def _add_tokens(self, made: Tensors, sample: Sample, fixed_length: int | None) -> None:
        assert sample.text
        tokenizer = self.tokenizer
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", 0)
        limits = (fixed_length, tokenizer.model_max_length, positions, _NO_LIMIT)
        most = min(limit for limit in limits if limit and limit > 0)
        count = len(tokenizer(sample.text, sample.context, verbose=False)["input_ids"])
        if count > most:
            made.warnings.append(f"Its text was cut to the {most:,} tokens that the model takes.")
        padding = {}
        if fixed_length:
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            padding = {"padding": "max_length", "padding_side": "right"}
        encoded = self.encode(sample.text, sample.context, most, return_tensors="np", **padding)
        made.arrays |= _as_arrays(encoded)

    def _with_image_tokens(self, text: str, image: Any) -> Any:
        """Prepare a picture for a language model, whose text must hold its place."""
        processor = self._processor
        token = str(getattr(processor, "image_token", ""))
        if token not in text and processor.chat_template:
            content = [{"type": "image"}, {"type": "text", "text": text}]
            chat = [{"role": "user", "content": content}]
            text = processor.apply_chat_template(chat, add_generation_prompt=True)
        elif token not in text:
            text = f"{getattr(processor, 'boi_token', token)}{text}"
        return processor(images=image, text=text, return_tensors="pt")

    def _taken(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Leave out what the model's class does not take, such as a tokenizer's types of token."""
        forward = getattr(self._model_class, "forward", None)
        takes = inspect.signature(forward).parameters if forward else arrays
        return {name: array for name, array in arrays.items() if name in takes} or arrays


def _lacking(part: str, kind: str) -> str:
    return (
        f"the model comes with no {part}, so it takes no {kind}. Give another kind of sample, or "
        "name a --preprocessor that has one."
    )


def _as_arrays(made: Any) -> dict[str, Array]:
    return {name: as_array(value) for name, value in made.items() if hasattr(value, "shape")}


def _read_image(content: bytes) -> Any:
    """Read a picture as a pipeline does: turned as its tag says, and in RGB."""
    from PIL import Image
    from transformers.image_utils import load_image

    try:
        image = Image.open(io.BytesIO(content))
        if image.mode.startswith(("I", "F")):
            raise InputError("it has over 8 bits of grey, which would turn white. Save it with 8.")
        return load_image(image)
    except InputError:
        raise
    except Image.UnidentifiedImageError:
        raise InputError("it is no picture of a known kind. Save it as JPEG or PNG.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"it cannot be read ({error}). Save it again.") from None


def _read_sound(content: bytes, rate: int) -> Array:
    """Read a sound as one channel, at the model's rate."""
    import soundfile
    import soxr

    try:
        channels, own_rate = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        said = error.error_string.rstrip(".")
        raise InputError(f"it cannot be read ({said}). Save it as WAV, FLAC or MP3.") from None
    if not len(channels):
        raise InputError("it holds no sound. Record or save it again.")
    sound: Array = channels.mean(axis=1)
    return sound if own_rate == rate else np.asarray(soxr.resample(sound, own_rate, rate))


def _fixed_length(inputs: Sequence[Argument]) -> int | None:
    """Give the one number of tokens that a function takes, if it takes only one."""
    types = (each.type for each in inputs if each.type and each.type.dtype.is_exact)
    return next((type.shape[1] for type in types if len(type.shape) == 2), None)


def _fitted(made: dict[str, Array], inputs: Sequence[Argument]) -> dict[str, Array]:
    """Give a function its inputs: by their names, or if it has none of those, in order."""
    offered = _implied_by(made) | made
    names = [each.name for each in inputs]
    if not all(name in offered for name in names):
        is_in_order = len(names) == 1 or (len(names) <= len(made) and not any(names))
        if not is_in_order:
            raise InputError(
                f"the model takes {', '.join(names)}, and the preprocessor gives "
                f"{', '.join(made)}. Export the model with those names, or give .npz samples."
            )
        names = list(made)[: len(names)]
    return {name: _as_taken(offered[name], each) for name, each in zip(names, inputs, strict=True)}


def _implied_by(made: dict[str, Array]) -> dict[str, Array]:
    """Make what exporters often ask for, and a preprocessor leaves to the model's defaults."""
    main = made.get("input_ids", made.get("input_values"))
    if main is None:
        return {}
    return {
        "attention_mask": np.ones(main.shape, np.int64),
        "token_type_ids": np.zeros(main.shape, np.int64),
        "position_ids": np.arange(main.shape[1], dtype=np.int64)[None],
    }


def _as_taken(array: Array, argument: Argument) -> Array:
    wanted = argument.type
    if wanted is None:
        return array
    if (
        array.ndim == len(wanted.shape) == 4
        and array.shape[1] == wanted.shape[3] != wanted.shape[1]
    ):
        array = np.moveaxis(array, 1, 3)  # The model has its channels last.
    if not wanted.admits_shape(array.shape) or (
        wanted.dtype.is_exact and not dtype_of(array.dtype).is_exact
    ):
        raise InputError(
            f"the preprocessor makes {'x'.join(map(str, array.shape))}x{dtype_of(array.dtype)} of "
            f"it, but the model takes {argument}. Name the --preprocessor that fits the model, or "
            "give .npz samples."
        )
    return array.astype(wanted.dtype.numpy)

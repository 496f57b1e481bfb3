"""From a case's text, picture or sound to its sample, and from a program to its preprocessor."""

import os
import posixpath
from collections.abc import Sequence

from ireefleet_jobs.base.errors import InputError, SpecError, at
from ireefleet_jobs.base.text import decode_text
from ireefleet_jobs.base.units import show_size
from ireefleet_jobs.resolve.context import Uploads
from ireefleet_jobs.resolve.job import Files, JobCase, Model, Sample, SampleFile
from ireefleet_jobs.spec.frontends import HUB_CONFIG
from ireefleet_jobs.spec.job_spec import Case, Program
from ireefleet_jobs.spec.samples import (
    CONFIG_OF_THE_GENERATOR,
    LARGEST_FILE,
    LONGEST_TEXT,
    SampleKind,
    checked_text,
    kind_of_sample,
)

_PREPROCESSOR = "preprocessor"


def require_one_input(case: Case) -> None:
    """Refuse a case that states its inputs in more than one way."""
    if case.context and not (case.text or case.sample):
        raise SpecError("this goes with a `text`. Add that, or remove this.", ("context",))
    if case.prompt and case.text:
        raise SpecError("this takes the place of `text`. Remove one of them.", ("prompt",))
    if case.sample and (case.text or case.prompt or case.image or case.audio):
        raise SpecError("this takes the place of text, image and audio. Remove it.", ("sample",))
    if case.sample_name and (case.inputs is not None or case.calls):
        raise SpecError("the case's sample gives its inputs. Remove these.", ("inputs",))


def with_tensors_as_inputs(case: Case) -> Case:
    """Make a sample that is a file of tensors the case's inputs."""
    if case.sample and kind_of_sample(case.sample) is SampleKind.TENSORS:
        return case.replace(inputs=(f"@{case.sample}",))
    return case


def resolve_sample(uploads: Uploads, case: Case) -> Sample:
    """Read a case's sample. Raises `InputError`, which names the file, if that is unusable."""
    paths = {SampleKind.IMAGE: case.image, SampleKind.AUDIO: case.audio}
    if case.sample:
        if not (kind := kind_of_sample(case.sample)):
            raise InputError(
                f"{posixpath.basename(case.sample)} is no sample by its suffix, as a .npz, .txt, "
                ".jpg, .png or .wav file is. Rename it, or move it out of the folder."
            )
        paths[kind] = case.sample
    text_file, image, audio = map(paths.get, (SampleKind.TEXT, SampleKind.IMAGE, SampleKind.AUDIO))
    return Sample(
        text=_text_in(uploads, text_file) if text_file else case.text or case.prompt,
        context=case.context,
        image=_file(uploads, image, LARGEST_FILE) if image else None,
        audio=_file(uploads, audio, LARGEST_FILE) if audio else None,
    )


def _file(uploads: Uploads, path: str, most: int) -> SampleFile:
    digest, file = uploads.find(path)
    name = posixpath.basename(path)
    with file:
        if file.seek(0, os.SEEK_END) > most:
            raise InputError(f"{name} is over the limit of {show_size(most)}. Make it smaller.")
    return SampleFile(name=name, digest=digest)


def _text_in(uploads: Uploads, path: str) -> str:
    found = _file(uploads, path, LONGEST_TEXT)
    with uploads.open(found.digest) as file:
        try:
            return checked_text(decode_text(file.read()).strip())
        except InputError as error:
            raise InputError(f"{found.name}: {error}") from None


def resolve_preprocessor(
    uploads: Uploads, program: Program, model: Model, cases: Sequence[JobCase]
) -> Model | None:
    """Find the files that prepare a program's samples. A config alone still names its labels."""
    files: Files = {}
    if program.preprocessor:
        with at("preprocessor"):
            uploads.lay(program.preprocessor, files, posixpath.dirname(program.preprocessor))
    elif model.generator:
        raise SpecError(
            f"{model.name} comes with no tokenizer, so it cannot read a prompt. Save that into its "
            "folder, or name one with --preprocessor."
        )
    elif any(case.sample and case.sample.needs_preparing for case in cases):
        raise SpecError(
            f"{model.name} comes with nothing that turns text, pictures or sound into its inputs. "
            "Name the model that it was made from, as in --preprocessor hf:ORG/NAME, or a folder "
            "with its tokenizer or processor."
        )
    elif model.frontend == "hf" and cases:
        files[HUB_CONFIG] = model.main_digest
    else:
        return None
    named = {f"{_PREPROCESSOR}/{posixpath.basename(name)}": each for name, each in files.items()}
    if model.generator and named.get(f"{_PREPROCESSOR}/{HUB_CONFIG}") != model.main_digest:
        named[f"{_PREPROCESSOR}/{CONFIG_OF_THE_GENERATOR}"] = model.main_digest
    return Model(frontend="hf", name=_PREPROCESSOR, files=named, task=program.task)

"""From a source's path to a model: its files, and the frontend that reads them."""

import posixpath
from collections.abc import Iterable

from ireefleet_jobs.resolve.context import ResolveContext
from ireefleet_jobs.resolve.job import Files, Model
from ireefleet_jobs.spec.frontends import (
    FRONTENDS,
    HUB_CONFIG,
    SAVED_MODEL,
    check_content,
    frontend_of,
    frontend_of_code,
    name_for,
    split_source,
)
from ireefleet_jobs.spec.other_files import is_exported_program, refuse_other_formats


def resolve_model(
    context: ResolveContext, source: str, extra_files: Files, stated: str | None
) -> Model:
    """Find a source's files and its frontend, unless that is `stated`."""
    path, symbol = split_source(source)
    files = dict(extra_files)
    name = context.uploads.lay(path, files, posixpath.dirname(path))
    if path not in context.submission.files:
        if f"{name}/{HUB_CONFIG}" in files and f"{name}/{SAVED_MODEL}" not in files:
            if stated not in (None, "hf"):
                raise ValueError(f"{path} is a Hugging Face model. Drop `frontend`.")
            return Model(frontend="hf", name=name, files=files)
        return _saved_model(context, path, name, files, stated)
    if stated == "hf":
        raise ValueError(f"a Hugging Face model is a folder with a {HUB_CONFIG}. Name that folder.")
    with context.open(files[name]) as file:
        refuse_other_formats(name, file)
        if is_exported_program(name, file):
            digest = files.pop(name)
            name = f"{posixpath.splitext(name)[0]}.pt2"
            files[name] = digest
        if stated:
            digest = files.pop(name)
            name = name_for(FRONTENDS[stated], name, file.read(512))
            files[name] = digest
            file.seek(0)
        frontend = stated or frontend_of(name).name
        check_content(name, file)
    if name.endswith(".py") and not stated:
        frontend = frontend_of_code(_scripts(context, name, files))
    if name.endswith(".py") and not symbol:
        raise ValueError(f"say which module of {name} to use, as in {name}:MyModule.")
    return Model(frontend=frontend, name=name, files=files, symbol=symbol)


def _scripts(context: ResolveContext, first: str, files: Files) -> Iterable[bytes]:
    for name in (first, *(each for each in files if each.endswith(".py"))):
        with context.open(files[name]) as file:
            yield file.read(1 << 20)


def _saved_model(
    context: ResolveContext, path: str, name: str, files: Files, stated: str | None
) -> Model:
    if (graph := f"{name}/{SAVED_MODEL}") not in files:
        raise ValueError(f"{path} has no {SAVED_MODEL}, so it is no SavedModel. Name a model.")
    if stated not in (None, "tensorflow"):
        raise ValueError(f"{path} is a SavedModel, which {stated} does not read. Drop `frontend`.")
    with context.open(files[graph]) as file:
        check_content(graph, file)
    return Model(frontend="tensorflow", name=name, files=files)

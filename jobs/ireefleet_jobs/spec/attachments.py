"""The file in which a node's owner attaches boards and emulators. No job can say any of this."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ireefleet_jobs.base.errors import SpecError
from ireefleet_jobs.spec.fields import (
    FilePath,
    Many,
    Name,
    NestedError,
    Selector,
    Size,
    Spec,
    lowered,
)
from ireefleet_jobs.spec.jobfile import JobFile

_KEYS_OF = {"ssh": ("host", "ssh_config", "folder", "cache"), "qemu": ("cpu", "sysroot")}


def _word(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,39}", name, re.ASCII):
        raise ValueError("this must be up to 40 letters, digits, dots, dashes and underscores.")
    return name


def _host(host: str) -> str:
    if not re.fullmatch(r"[^-\s]\S*", host):
        raise ValueError(
            "this must be one host, as ssh takes it. Put ssh's options in its own config."
        )
    return host


def _machine(name: object) -> object:
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(str(lowered(name)), lowered(name))


class Attachment(Spec):
    name: Annotated[str, AfterValidator(_word)]
    via: Annotated[Literal["ssh", "qemu"], BeforeValidator(lowered)]
    arch: Annotated[Literal["aarch64", "riscv64", "x86_64"] | None, BeforeValidator(_machine)] = (
        None
    )
    """A board is asked, unless this is given."""
    tools: Annotated[FilePath, AfterValidator(str.strip)] = ""
    """The folder of its own `iree-run-module`. By default, it gets the toolchain's."""
    labels: Selector = {}

    host: Annotated[Name, AfterValidator(_host)] | None = None
    ssh_config: FilePath = ""
    folder: Name = ".cache/ireefleet"
    """On the board. A relative one lies in the home of its user."""
    cache: Annotated[Size, Field(gt=0)] = 1 << 30

    cpu: Name = "max"
    sysroot: FilePath = ""

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        for via, keys in _KEYS_OF.items():
            for key in self.model_fields_set.intersection(keys) if via != self.via else ():
                problem = f'this key goes with via = "{via}". Remove it.'
                raise NestedError(SpecError(problem, (key,)))
        if self.via == "ssh" and not self.host:
            raise ValueError('a board needs a host, such as host = "pi5.lab". Add it.')
        if self.via == "qemu" and self.arch not in ("aarch64", "riscv64"):
            raise ValueError('an emulator needs arch = "aarch64" or "riscv64". Add it.')
        return self

    def beside(self, file: Path) -> "Attachment":
        """Make the node's paths absolute. Those on a board stay, since ssh starts in its home."""
        if self.via == "ssh":
            paths = {key: getattr(self, key).removeprefix("~/") for key in ("folder", "tools")}
            own = ["ssh_config"]
        else:
            paths, own = {}, ["tools", "sysroot"]
        for key in (key for key in own if getattr(self, key)):
            paths[key] = str(file.absolute().parent / Path(getattr(self, key)).expanduser())
        return self.replace(**paths)


class _AttachFile(Spec):
    device: Many[Attachment]


def read_attachments(path: Path) -> list[Attachment]:
    file = JobFile.read(path)
    data = file.parse()
    with file.locating():
        if not isinstance(data, dict) or not data:
            raise SpecError("it attaches nothing. Add a [[device]] with a name, `via` and a host.")
        attachments = _AttachFile.of(data).device
        for index, each in enumerate(attachments):
            if any(each.name == earlier.name for earlier in attachments[:index]):
                problem = f"two devices are named {each.name}. Rename one."
                raise SpecError(problem, ("device", index, "name"))
    return [each.beside(path) for each in attachments]

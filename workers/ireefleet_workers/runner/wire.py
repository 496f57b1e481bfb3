"""Messages between a node and its children: a JSON header and raw buffers. Never a pickle."""

import errno
import json
import os
import socket
import struct
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

Header = dict[str, Any]
Buffer = bytes | bytearray | memoryview
Payload = Buffer | Path
"""A node keeps what is large in a file, so that only its children ever hold it in memory."""
Response = tuple[Header, Sequence[Buffer]]
Handler = Callable[[Header, list[bytearray]], Response]

ErrorKind = Literal["refusal", "unsupported", "memory", "system", "bug"]
"""Of an exception in a child: the program's, our limit, refused memory, the machine's, or a bug."""

SYSTEM_ERRORS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE),
    *(errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EAGAIN),
)
"""What a machine says when it is short of something or broken."""

_LONGEST_HEADER = 64 << 20
_CHUNK, _SMALL = 1 << 20, 16 << 10


class RefusedError(Exception):
    """A child's diagnostic, worded for the user. Its `cause` becomes that of the failure."""

    def __init__(self, text: str, cause: str = "") -> None:
        super().__init__(text)
        self.cause = cause


class UnsupportedError(RefusedError):
    """A limit of ireefleet's own, which is no verdict on the program or on IREE."""


class BrokenInstallationError(Exception):
    """A child cannot load the software that its node is meant to have."""


def size_of(payload: Payload) -> int:
    return payload.stat().st_size if isinstance(payload, Path) else len(payload)


def send(channel: socket.socket, header: Header, payloads: Sequence[Payload] = ()) -> None:
    text = json.dumps([header, [size_of(each) for each in payloads]]).encode()
    head = struct.pack("!Q", len(text)) + text
    small = [each for each in payloads if not isinstance(each, Path) and len(each) < _SMALL]
    if len(small) == len(payloads):  # In one piece, so that the other side wakes only once.
        channel.sendall(b"".join([head, *small]))
        return
    channel.sendall(head)
    for payload in payloads:
        if isinstance(payload, Path):
            with payload.open("rb") as file:
                channel.sendfile(file)
        else:
            channel.sendall(payload)


def receive(channel: socket.socket) -> tuple[Header, list[bytearray]]:
    """The next message. Raises EOFError once the other side has gone."""
    header, sizes = receive_header(channel)
    return header, [read(channel, size) for size in sizes]


def receive_header(channel: socket.socket) -> tuple[Header, list[int]]:
    """Receive a header, with the sizes of the buffers that follow it."""
    (length,) = struct.unpack("!Q", read(channel, 8))
    if length > _LONGEST_HEADER:
        raise EOFError
    header, sizes = json.loads(read(channel, length))
    return header, sizes


def read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := channel.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return data


def read_into_file(channel: socket.socket, size: int, path: Path) -> Path:
    with path.open("xb") as file:
        for start in range(0, size, _CHUNK):
            file.write(read(channel, min(_CHUNK, size - start)))
    return path


def serve(
    channel: socket.socket,
    handlers: Mapping[str, Handler],
    is_refusal: Callable[[BaseException], bool],
) -> None:
    """Answer requests until the node hangs up. An exception is an answer too.

    `is_refusal` tells what IREE or a framework raises about a program from a bug of ours.
    """
    while True:
        try:
            request, buffers = receive(channel)
        except (EOFError, ConnectionError):
            return
        try:
            reply = handlers[request["op"]](request, buffers)
        except (Exception, SystemExit) as error:
            reply = _answer_for(error, is_refusal), ()
        send(channel, *reply)
        del reply, buffers  # An idle child must not hold the last request's tensors.


def _answer_for(error: BaseException, is_refusal: Callable[[BaseException], bool]) -> Header:
    kind: ErrorKind = "refusal" if isinstance(error, RefusedError) or is_refusal(error) else "bug"
    if isinstance(error, UnsupportedError):
        kind = "unsupported"
    if isinstance(error, ImportError):  # One in a user's own code comes as a refusal.
        kind = "system"
    for each in with_causes(error):
        if isinstance(each, MemoryError):
            kind, error = "memory", each
        elif isinstance(each, BrokenInstallationError) or _is_system_error(each):
            kind, error = "system", each
    if isinstance(error, RefusedError):
        return {"error": str(error), "kind": kind, "cause": error.cause}
    traceback.print_exception(error)
    said = f"{type(error).__name__}: {error}"
    is_ours = type(error).__module__.startswith("ireefleet")
    return {"error": said, "kind": kind, "cause": "" if is_ours else said}


def _is_system_error(error: BaseException) -> bool:
    if not isinstance(error, OSError):
        return False
    scratch = os.environ.get("TMPDIR")
    return error.errno in SYSTEM_ERRORS or bool(scratch and not Path(scratch).is_dir())


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """A frontend may have put a machine's trouble in the words of a refusal."""
    while error is not None:
        yield error
        error = error.__context__

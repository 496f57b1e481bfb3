"""A closed terminal ends a command as Ctrl-C does."""

import os
import signal
from typing import NoReturn

_TERMINALS = [fd for fd in (1, 2) if os.isatty(fd)]
"""As they were at the start: one that has hung up no longer says that it is a terminal."""


def end_on_hangup() -> None:
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under `nohup`, it goes on.
        signal.signal(signal.SIGHUP, _interrupt)


def leave_the_terminal() -> None:
    """Writing to it would now fail, and cut the clean-up short. So would a second SIGHUP."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        for fd in _TERMINALS:
            if not os.isatty(fd):
                os.dup2(nowhere.fileno(), fd)


def _interrupt(*_: object) -> NoReturn:
    leave_the_terminal()
    raise KeyboardInterrupt

"""Start a program in a process that first confines itself.

Only that process can be given its own folder in /proc, since a rule names a folder that exists.
NVIDIA's driver fails to start unless it can name its threads there. Sanitizers and qemu read there.
"""

import ctypes
import os
import signal
import struct
import sys

from ireefleet_workers.children import system_calls

VARIABLE_PREFIX = "TOOL_"
"""Marks the program's variables. Under their own names, they would also act on the launcher."""
_ADD_RULE, _RESTRICT_SELF, _PATH_BENEATH = 445, 446, 1


def main() -> None:
    """Take the numbers that `process.start` gives, and then the command.

    If the program cannot be started, the error's number goes to a pipe that success closes.
    """
    errors, ruleset, proc_access, landlock_abi = map(int, sys.argv[1:5])
    command = sys.argv[5:]
    environment = {
        name.removeprefix(VARIABLE_PREFIX): value
        for name, value in os.environ.items()
        if name.startswith(VARIABLE_PREFIX)
    }
    os.set_inheritable(errors, False)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
        signal.signal(number, signal.SIG_DFL)
    try:
        system_calls.restrict(landlock_abi=landlock_abi, has_network=False)
        _enforce_with_own_proc(ruleset, proc_access)
        os.execve(command[0], command, environment)
    except OSError as error:
        os.write(errors, str(error.errno).encode())
        os._exit(1)


def _enforce_with_own_proc(ruleset: int, access: int) -> None:
    own = os.open("/proc/self", os.O_PATH)
    os.set_inheritable(own, True)  # The rule lasts only while this is open.
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    rule = struct.pack("=Qi", access, own)
    system_calls.require(syscall(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0))
    system_calls.require(syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)

"""Keep a thread from what Landlock does not govern: capabilities, and some system calls.

The launcher loads this for every tool that it starts, so it imports little.
"""

import ctypes
import errno
import os
import struct

_LIBC = ctypes.CDLL(None, use_errno=True)

MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7, "riscv64": 0xC00000F3}
"""Each with its name to seccomp."""

# The first versions of Landlock's ABI that govern these. Below them, the filter stands in.
TRUNCATION_ABI = 3
SIGNALS_ABI = 6
UNIX_SOCKETS_ABI = 9

# A call's number on x86-64, and on the other machines. They lack some of the older calls.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "seccomp": (317, 277), "socket": (41, 198), "socketpair": (53, 199), "connect": (42, 203),
    "open": (2, None), "openat": (257, 56), "openat2": (437, 437), "truncate": (76, 45),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16),
    "getxattr": (191, 8), "lgetxattr": (192, 9), "listxattr": (194, 11), "llistxattr": (195, 12),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195),
    "semget": (64, 190), "semop": (65, 193), "semtimedop": (220, 192), "semctl": (66, 191),
    "msgget": (68, 186), "msgsnd": (69, 189), "msgrcv": (70, 188), "msgctl": (71, 187),
    "mq_open": (240, 180), "mq_unlink": (241, 181), "syslog": (103, 116), "bpf": (321, 280),
    "io_uring_setup": (425, 425), "inotify_add_watch": (254, 27), "fanotify_init": (300, 262),
    "kill": (62, 129), "tkill": (200, 130), "tgkill": (234, 131), "pidfd_send_signal": (424, 424),
    "rt_sigqueueinfo": (129, 138), "rt_tgsigqueueinfo": (297, 240),
    "prlimit64": (302, 261), "fcntl": (72, 25), "ioctl": (16, 29),
}  # fmt: skip
_FIRST_UNKNOWN = 463
"""Calls from this number on are newer than these rules, or are x32's. They seem not to exist."""

_CHANGE_A_FILES_ATTRIBUTES = (
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "fchown", "lchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat"),
    *("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr"),
)
_READ_A_PATHS_ATTRIBUTES = ("getxattr", "lgetxattr", "listxattr", "llistxattr")
_REACH_WHAT_OTHERS_KEEP = (
    *("add_key", "request_key", "keyctl", "syslog", "bpf", "inotify_add_watch", "fanotify_init"),
    *("shmget", "shmat", "shmctl", "semget", "semop", "semtimedop", "semctl"),
    *("msgget", "msgsnd", "msgrcv", "msgctl", "mq_open", "mq_unlink"),
)

_ALLOW = 0x7FFF0000
_FAIL_WITH = 0x00050000
_DO_NOTHING = _FAIL_WITH | 0
_REFUSE = _FAIL_WITH | errno.EACCES
_WHOLE = 0xFFFFFFFF
_ACCESS_MODE = os.O_WRONLY | os.O_RDWR

_Test = tuple[int, int, int]
"""The place of an argument, a mask for it, and the value that it must then have."""
_Rule = tuple[str, list[_Test], int]
"""A call, tests that must all hold, and the answer. The first rule that fits decides."""


def restrict(*, landlock_abi: int, has_network: bool) -> None:
    """Restrict the calling thread for good, and all that it starts."""
    no_new_privileges, capabilities_version_3 = 38, 0x20080522
    # With no new privileges, not even root gets its capabilities back by starting a program.
    require(_LIBC.prctl(no_new_privileges, 1, 0, 0, 0))
    require(_LIBC.capset(struct.pack("Ii", capabilities_version_3, 0), bytes(24)))
    rules = [
        *_file_rules(landlock_abi),
        *_socket_rules(landlock_abi, has_network),
        *_process_rules(landlock_abi),
    ]
    steps = _assemble(rules)
    code = ctypes.create_string_buffer(b"".join(steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    set_filter, keep_speculation = 1, 4  # Without that, older kernels slow the process down.
    require(_LIBC.syscall(_number_of("seccomp"), set_filter, keep_speculation, program))


def require(status: int) -> None:
    """Raise the error of a call into the C library, if it failed."""
    if status:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot confine: {os.strerror(number)}")


def _file_rules(landlock_abi: int) -> list[_Rule]:
    # A filter cannot see a path, so it cannot spare the scratch folder. These calls succeed and
    # change nothing, because copying a file, as `shutil.copy` does, fails if they fail.
    rules: list[_Rule] = [(call, [], _DO_NOTHING) for call in _CHANGE_A_FILES_ATTRIBUTES]
    rules += [(call, [], _FAIL_WITH | errno.ENOTSUP) for call in _READ_A_PATHS_ATTRIBUTES]
    # Their arguments lie in memory, where a filter cannot look.
    rules += [(call, [], _FAIL_WITH | errno.ENOSYS) for call in ("openat2", "io_uring_setup")]
    for call, flags in (("open", 1), ("openat", 2)):
        # That mode asks neither to read nor to write, so Landlock lets it open any device.
        rules.append((call, [(flags, _ACCESS_MODE, _ACCESS_MODE)], _REFUSE))
        if landlock_abi < TRUNCATION_ABI:
            only_reads_but_truncates = (flags, _ACCESS_MODE | os.O_TRUNC, os.O_TRUNC)
            rules.append((call, [only_reads_but_truncates], _REFUSE))
    if landlock_abi < TRUNCATION_ABI:
        rules.append(("truncate", [], _REFUSE))
    return rules


def _socket_rules(landlock_abi: int, has_network: bool) -> list[_Rule]:
    """Landlock knows plain TCP and UDP only, and a multipath socket can reach any TCP port."""
    unix, ipv4, ipv6, netlink = ((0, _WHOLE, family) for family in (1, 2, 10, 16))
    routes, device_events = ((2, _WHOLE, protocol) for protocol in (0, 15))
    stream, packets = ((1, 0xF, kind) for kind in (1, 5))
    rules: list[_Rule] = [("socket", [netlink, each], _ALLOW) for each in (routes, device_events)]
    if has_network:
        rules += [("socket", [family], _ALLOW) for family in (ipv4, ipv6)]
    if landlock_abi >= UNIX_SOCKETS_ABI:
        rules += [(call, [unix], _ALLOW) for call in ("socket", "socketpair")]
    else:
        # These two kinds reach nobody without `connect`, whereas a datagram names its receiver.
        rules += [("socketpair", [unix, kind], _ALLOW) for kind in (stream, packets)]
        if not has_network:
            # NVIDIA's driver needs a socket to listen on. It also looks for its optional daemons,
            # and gets the answer that it would get if they were not running.
            rules += [("socket", [unix, kind], _ALLOW) for kind in (stream, packets)]
            rules.append(("connect", [], _FAIL_WITH | errno.ENOENT))
    return [*rules, ("socket", [], _REFUSE), ("socketpair", [], _REFUSE)]


def _process_rules(landlock_abi: int) -> list[_Rule]:
    rules: list[_Rule] = [(call, [], _REFUSE) for call in _REACH_WHAT_OTHERS_KEEP]
    rules += [("prlimit64", [(0, _WHOLE, 0)], _ALLOW), ("prlimit64", [], _REFUSE)]
    if landlock_abi < SIGNALS_ABI:
        for call in ("kill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"):
            rules += [(call, [(0, _WHOLE, os.getpid())], _ALLOW), (call, [], _REFUSE)]
        rules += [(call, [], _REFUSE) for call in ("tkill", "pidfd_send_signal")]
        # These name the process that gets a signal when a file is ready.
        rules += [("fcntl", [(1, _WHOLE, command)], _REFUSE) for command in (8, 15)]
        rules += [("ioctl", [(1, _WHOLE, command)], _REFUSE) for command in (0x8901, 0x8902)]
    return rules


def _assemble(rules: list[_Rule]) -> list[bytes]:
    """Turn rules into the steps of a classic BPF program, which allows what no rule names."""
    load, mask, if_equal, if_at_least, answer = 0x20, 0x54, 0x15, 0x35, 0x06
    call_at, machine_at, arguments_at = 0, 4, 16
    # Each is an operation, how many steps to skip if it holds and if not, and its operand.
    steps = [
        (load, 0, 0, machine_at),
        (if_equal, 0, 2, MACHINES[os.uname().machine]),
        (load, 0, 0, call_at),
        (if_at_least, 0, 1, _FIRST_UNKNOWN),
        (answer, 0, 0, _FAIL_WITH | errno.ENOSYS),
    ]
    for call, tests, verdict in rules:
        number = _number_of(call)
        if number is None:
            continue
        # A rule is built from its end, since each failed test skips all that follows it.
        rest = [(answer, 0, 0, verdict)]
        for place, bits, value in tests:
            loading = [(load, 0, 0, arguments_at + 8 * place), (mask, 0, 0, bits)]
            rest = [*loading, (if_equal, 0, len(rest), value), *rest]
        steps += [(load, 0, 0, call_at), (if_equal, 0, len(rest), number), *rest]
    steps.append((answer, 0, 0, _ALLOW))
    return [struct.pack("HBBI", *step) for step in steps]


def _number_of(call: str) -> int | None:
    on_x86, elsewhere = _NUMBERS[call]
    return on_x86 if os.uname().machine == "x86_64" else elsewhere

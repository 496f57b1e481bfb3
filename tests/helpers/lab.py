"""Machines for real Ray nodes: each has its own network, processes, name and files.

They hang on one bridge, in a network namespace that the calling thread enters, so nothing that
they send can leave. That needs root, or `unshare --map-root-user --net`.
"""

import ctypes
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from services import Server, kill, suspend
from support import IREEFLEET, eventually, runners_among, those_of

_CLONE_NEWNET = 0x40000000
_LIBC = ctypes.CDLL(None)
HEAD = "10.77.0.2:6379"
RAY_TOKEN = {"RAY_AUTH_TOKEN": "ray-secret"}


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


class Machine:
    """Its home is on a disk of its own, apart from its folder for temporary files."""

    def __init__(self, lab, name, command, env, disk):
        self.name, self.folder, self.log = name, lab.folder, lab.folder / f"{name}.log"
        number = len(lab.machines) + 2
        self._cable = f"cable{number}"
        set_up = f"""
            mount -t tmpfs own {lab.folder} && mkdir {lab.folder}/home {lab.folder}/tmp &&
            mount -t tmpfs -o size={disk} disk {lab.folder}/home &&
            hostname {name} && echo && read plugged &&
            ip address add 10.77.0.{number}/24 dev eth0 && ip link set eth0 up &&
            ip link set lo up && ip route add default via 10.77.0.1 && exec "$@" >&2"""
        apart = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        private = {"HOME": "", "TMPDIR": "/tmp", "IREEFLEET_HOME": "/home"}
        private = {name: f"{lab.folder}{below}" for name, below in private.items()}
        private["IREEFLEET_LOCKS"] = ""  # So they are among its own temporary files.
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                ["unshare", *apart, "sh", "-c", set_up, "sh", *map(str, command)],
                env=os.environ | RAY_TOKEN | private | env,
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self._process.stdout.readline()
        self.pid = self._process.pid
        peer = ("peer", "name", "eth0", "netns", self._process.pid)
        ip("link", "add", self._cable, "master", "switch", "up", "type", "veth", *peer)
        with self._process.stdin as plugged:
            plugged.write(b"\n")

    def processes(self, text=""):
        below = psutil.Process(self._process.pid).children(recursive=True)
        return those_of(below, lambda each: text in " ".join(each.cmdline()))

    def runners(self):
        return runners_among(self.processes())

    def path(self, name):
        return Path(f"/proc/{self._process.pid}/root{self.folder}/{name}")

    def run(self, *command):
        """Among its own mounts and processes."""
        spaces = f"/proc/{self.pid}/ns"
        inside = [f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]
        subprocess.run(["nsenter", *inside, *command], check=True)

    def plug(self, *, into):
        ip("link", "set", self._cable, "up" if into else "down")

    def power_off(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()


def freeze(machine):
    return suspend(machine.processes())


def cut_off(machine):
    machine.plug(into=False)
    return lambda: machine.plug(into=True)


def crash(machine):
    kill(*machine.processes("raylet/raylet"), *machine.processes("ray::"))
    return lambda: None


def stop(machine):
    """With SIGTERM, as systemd would. The machine's service manager starts it again."""
    for process in machine.processes(f"{IREEFLEET} node"):
        with suppress(psutil.NoSuchProcess):
            if process.cmdline()[:1] != ["sh"]:
                process.terminate()
    return lambda: None


def fill_the_disk(machine):
    with suppress(OSError), machine.path("home/filler").open("wb", buffering=0) as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(machine.path("home")).free)
    return lambda: machine.path("home/filler").unlink(missing_ok=True)


def make_the_disk_read_only(machine):
    """By a mount over it, since a remount is refused while any file is open for writing."""
    home = f"{machine.folder}/home"
    machine.run("mount", "--bind", "-o", "ro", home, home)
    return lambda: machine.run("umount", "--lazy", home)


def remove_tmpdir(machine):
    moved = machine.path("tmp").rename(machine.path("tmp-gone"))

    def mend():
        shutil.rmtree(machine.path("tmp"), ignore_errors=True)  # Ray may have made a new one.
        moved.rename(machine.path("tmp"))

    return mend


DISK_FAULTS = (fill_the_disk, make_the_disk_read_only, remove_tmpdir)
FAULTS = (crash, freeze, cut_off)
"""Each strikes a machine, and gives what mends it."""


class Lab:
    def __init__(self):
        self._outside = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        if _LIBC.unshare(_CLONE_NEWNET):
            raise PermissionError("no network namespace")
        ip("link", "set", "lo", "up")
        ip("link", "add", "switch", "up", "type", "bridge")
        ip("address", "add", "10.77.0.1/24", "dev", "switch")
        self.folder = Path(tempfile.mkdtemp(prefix="", dir="/tmp"))  # Short, for Ray's sockets.
        self.machines, self.server = {}, None

    def machine(self, name, *command, disk="50%", **env):
        self.machines[name] = Machine(self, name, command, env, disk)
        return self.machines[name]

    def head(self):
        return self.machine("head", IREEFLEET, "node", "--head")

    def node(self, name, *options, slots=1, **env):
        """It is started again after an orderly stop, as a service would be."""
        command = [IREEFLEET, "node", "--join", HEAD, f"--slots={slots}", *options]
        return self.machine(
            name, "sh", "-c", 'while "$@"; do sleep 0.5; done', "sh", *command, **env
        )

    def serve(self, *options):
        self.server = Server(self.folder / "server", "--ray", HEAD, *options, env=RAY_TOKEN).start()
        return self.server.fleet()

    def health(self):
        return {each.id: each.health for each in self.server.fleet().devices()}

    def await_healthy(self, *names):
        def is_ready():
            devices = [each for each in self.server.fleet().devices() if each.node in names]
            checked = {each.node for each in devices if each.health == "healthy"}
            return checked == set(names) and all(each.health != "unchecked" for each in devices)

        eventually(is_ready, 180, pause=0.5)

    def close(self):
        if self.server:
            self.server.crash()
        for machine in self.machines.values():
            machine.power_off()
        _LIBC.setns(self._outside, _CLONE_NEWNET)
        os.close(self._outside)
        shutil.rmtree(self.folder)

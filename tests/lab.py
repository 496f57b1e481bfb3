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
from support import IREEFLEET, eventually

_CLONE_NEWNET = 0x40000000
_LIBC = ctypes.CDLL(None)
HEAD = "10.77.0.2:6379"
RAY_TOKEN = {"RAY_AUTH_TOKEN": "ray-secret"}


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


class Machine:
    def __init__(self, lab, name, command, env):
        self.name, self.folder, self.log = name, lab.folder, lab.folder / f"{name}.log"
        number = len(lab.machines) + 2
        self._cable = f"cable{number}"
        set_up = f"""
            mount -t tmpfs own {lab.folder} && hostname {name} && echo && read plugged &&
            ip address add 10.77.0.{number}/24 dev eth0 && ip link set eth0 up &&
            ip link set lo up && ip route add default via 10.77.0.1 && exec "$@" >&2"""
        apart = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        private = dict.fromkeys(("HOME", "TMPDIR", "IREEFLEET_HOME"), str(lab.folder))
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
        peer = ("peer", "name", "eth0", "netns", self._process.pid)
        ip("link", "add", self._cable, "master", "switch", "up", "type", "veth", *peer)
        with self._process.stdin as plugged:
            plugged.write(b"\n")

    def processes(self, text=""):
        found = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if text in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def runners(self):
        forked = self.processes("ireefleet_workers.runner")
        return [each for each in forked if each.is_running() and each.parent() in forked]

    def path(self, name):
        return Path(f"/proc/{self._process.pid}/root{self.folder}/{name}")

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
        self.folder = Path(tempfile.mkdtemp(prefix="lab", dir="/tmp"))  # Short, for Ray's sockets.
        self.machines, self.server = {}, None

    def machine(self, name, *command, **env):
        self.machines[name] = Machine(self, name, command, env)
        return self.machines[name]

    def head(self):
        return self.machine("head", IREEFLEET, "node", "--head")

    def node(self, name, *options, **env):
        return self.machine(name, IREEFLEET, "node", "--join", HEAD, "--slots=1", *options, **env)

    def serve(self):
        self.server = Server(self.folder / "server", "--ray", HEAD, env=RAY_TOKEN).start()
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

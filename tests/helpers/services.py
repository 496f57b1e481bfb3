"""Real servers on loopback, for the tests and the benchmarks. Each owns the processes it starts."""

import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
from support import IREEFLEET, apart, eventually, processes_of, runners_among, those_of

from ireefleet import Fleet
from ireefleet.executors.ray.access import why_unreachable

_TRUSTS_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""For plain HTTP. By default each client loads every authority, which takes longer than a call."""


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def answers(url, verify=None):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, verify=verify or _TRUSTS_NOBODY).status_code == 200
    return False


def kill(*processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def suspend(processes):
    """Gives what resumes them. Some may have ended by either time."""

    def send(number):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    send(signal.SIGSTOP)
    return lambda: send(signal.SIGCONT)


class Postgres:
    BIN = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)

    def __init__(self, host="127.0.0.1", port=None, role="fleet"):
        self.folder = tempfile.mkdtemp(prefix="postgres-", dir="/tmp")
        self.host, self.port, self.role = host, port or free_ports(1)[0], role
        self.user, self.prefix = None, []
        if os.geteuid() == 0:  # It refuses to run as root.
            try:
                shutil.chown(self.folder, "postgres")
                self.user = "postgres"
            except OSError:  # Under `unshare --map-root-user`, there is no other user.
                self.prefix = ["unshare", "--map-user=1", "--map-group=1"]
        self._call(
            "initdb",
            "--auth=trust",
            f"--username={role}",
            "--no-sync",
            "--encoding=UTF8",
            "--no-locale",
        )
        with Path(self.folder, "pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet trust\n")
        self.start()

    def start(self):
        options = f"-p {self.port} -h {self.host} -k {self.folder}"
        options += " -c fsync=off"  # It guards only against the end of the whole machine.
        self._call("pg_ctl", "start", "--wait", "-l", f"{self.folder}/log", "-o", options)

    def crash(self):
        self._call("pg_ctl", "stop", "--mode=immediate")

    def close(self):
        self.crash()
        shutil.rmtree(self.folder)

    def new_database(self, name=None, template="template1"):
        import psycopg  # Slow to load, and most tests need only the rest of this file.

        name = name or f"db{uuid.uuid4().hex}"
        server = f"postgresql://{self.role}:db-secret@{self.host}:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return f"{server}/{name}"

    def _call(self, program, *arguments):
        command = [*self.prefix, self.BIN / program, "-D", self.folder, *arguments]
        subprocess.run(command, user=self.user, cwd="/", check=True, stdout=subprocess.DEVNULL)


class PgBouncer:
    """In transaction mode, and taking turns among its connections so that each client meets all."""

    PROGRAM = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")

    def __init__(self, postgres):
        self._postgres, (self._port,) = postgres, free_ports(1)
        (users := Path(postgres.folder, "pgbouncer-users")).write_text(f'"{postgres.role}" ""\n')
        (settings := users.with_name("pgbouncer.ini")).write_text(
            f"[databases]\n* = host={postgres.host} port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self._port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {users}\npool_mode = transaction\n"
            "server_round_robin = 1\nserver_idle_timeout = 3\nserver_login_retry = 1\n"
        )
        self._process = subprocess.Popen(
            [*postgres.prefix, self.PROGRAM, "--quiet", settings], user=postgres.user, cwd="/"
        )
        eventually(lambda: not why_unreachable(f"127.0.0.1:{self._port}"))

    def new_database(self, **options):
        direct = self._postgres.new_database(**options)
        return direct.replace(f":{self._postgres.port}/", f":{self._port}/")

    def close(self):
        self._process.kill()
        self._process.wait()


class Seaweed:
    """An S3 server."""

    WEED = shutil.which("weed", path=f"{sys.prefix}/seaweedfs/bin:{os.environ['PATH']}")

    def __init__(self, folder):
        names = [
            f"{part}.port{grpc}"
            for part in ("s3", "master", "volume", "filer")
            for grpc in ("", ".grpc")
        ]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "id",
            "AWS_SECRET_ACCESS_KEY": "s3-secret",
        }
        options = [
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=64",
        ]
        options += [
            "-volume.max=100",
            "-s3",
            "-s3.port.iceberg=0",
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [self.WEED, "server", f"-dir={folder}", *options],
                cwd=folder,
                env=os.environ | self.environment,
                stdout=log,
                stderr=log,
            )
        self._filer = f"http://127.0.0.1:{ports['filer.port']}"
        eventually(lambda: answers(f"{self.endpoint}/status"))

    def new_bucket(self):
        name = uuid.uuid4().hex
        httpx.post(f"{self._filer}/buckets/{name}/", trust_env=False).raise_for_status()
        return f"s3://{name}/fleet"

    def close(self):
        self._process.kill()
        self._process.wait()


class ServerClients:
    """The ways to talk to the server at `self.url`."""

    TOKEN = "admin-secret"

    def fleet(self, token=TOKEN):
        return Fleet(self.url, token=token)

    def http(self, token=TOKEN):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(
            base_url=self.url, headers=headers, trust_env=False, verify=_TRUSTS_NOBODY, timeout=60
        )


def signed_in(server, token):
    """An HTTP client with a session, and the proof that its forms need."""
    http = server.http(None)
    assert http.post("/signin", data={"token": token}).status_code == 303
    return http, {"proof": re.search(r'name="proof" value="(\w+)"', http.get("/").text)[1]}


class Server(ServerClients):
    """`ireefleet serve`, which keeps its port when it is started again."""

    def __init__(self, home, *options, prefix=(), verify=None, env=None):
        self.home, self.log = Path(home), Path(f"{home}.log")
        (port,) = free_ports(1)
        self.url = f"{'https' if verify else 'http'}://127.0.0.1:{port}"
        self._command = [
            *prefix,
            IREEFLEET,
            "serve",
            f"--port={port}",
            f"--home={home}",
            *map(str, options),
        ]
        self._verify, self._env = verify, env or {}

    def start(self):
        ours = {"IREEFLEET_ADMIN_TOKEN": self.TOKEN} | apart(self.home)
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, env=os.environ | ours | self._env, stdout=log, stderr=log
            )
        eventually(
            lambda: (
                self.process.poll() is not None
                or answers(f"{self.url}/healthz", verify=self._verify)
            )
        )
        assert self.process.poll() is None, self.log.read_text()
        return self

    def processes(self, text=""):
        return those_of(processes_of(self.home), lambda each: text in " ".join(each.cmdline()))

    def runners(self):
        return runners_among(self.processes())

    def crash(self):
        """Every process at once, as when the machine loses power."""
        self.process.kill()
        self.process.wait()
        while left := self.processes():
            kill(*left)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.crash()

"""Every command on a terminal of 80 columns, with the long names that exporters write."""

import fcntl
import os
import pty
import re
import shlex
import struct
import subprocess
import termios
from contextlib import suppress

import pytest
from receivers import receiving
from rich.cells import cell_len
from services import Server, answers, free_ports
from support import CASES, IREEFLEET, adds, eventually, temporary_folder

from ireefleet.cli import COMMANDS

LONG = "bert_encoder_layer_11_attention_self_query_MatMul_output_0_QuantizeLinear_模型_fused_v2"
CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def start(folder, *arguments, columns=80, env=()):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
    usual = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
    home = {"IREEFLEET_HOME": str(folder / "home"), "TMPDIR": temporary_folder(folder / "home")}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = usual | home | {"TERM": "xterm"} | dict(env)
    process = subprocess.Popen([IREEFLEET, *arguments], cwd=folder, env=environment, **streams)
    os.close(theirs)
    return process, ours


def lines_of(process, terminal):
    shown = b""
    with suppress(OSError):  # Linux says so when the other end is closed.
        while chunk := os.read(terminal, 1 << 16):
            shown += chunk
    os.close(terminal)
    process.wait()
    assert b"Traceback" not in shown, shown.decode()
    return [line.rstrip() for line in CONTROL.sub("", shown.decode()).splitlines()]


@pytest.mark.long
def test_every_command_fits_80_columns(tmp_path):
    (models := tmp_path / "models").mkdir()
    (models / f"{LONG}.mlir").write_text(adds(1.0).replace("@main", f"@{LONG[:70]}"))
    (models / f"broken_{LONG}.mlir").write_text((CASES / "undefined_value.mlir").read_text())
    model, tried, too_wide = f"models/{LONG}.mlir", set(), {}
    quick, label = "--time 20ms --target cpu --target vmvx", f"--label branch={LONG}"

    def check(line, status=0, env=None):
        words = shlex.split(line)
        process, terminal = start(tmp_path, *words, env=remote if env is None else env)
        lines = lines_of(process, terminal)
        assert process.returncode == status, "\n".join([line, *lines])
        tried.update((words[0], " ".join(words[:2])))
        too_wide[line] = [each for each in lines if cell_len(each) > 80]
        return lines

    with Server(tmp_path / "served", "--executor=local") as server, receiving(500) as receiver:
        remote = {"IREEFLEET_SERVER": server.url, "IREEFLEET_TOKEN": server.TOKEN}
        check(f"run models --name {LONG} {quick} {label}", 1)
        check(f"run {model} --input 2xf32=1 --expect 2xf32=5 --name wrong --baseline {LONG}", 1)
        check(f"compare {model} {quick} --name compared")
        check(f"submit {model} --target cuda --name waits")
        for line in ("jobs", "cancel waits", "retry waits", "cancel waits", f"logs {LONG}"):
            check(line)
        for line in (f"show {LONG}", f"wait {LONG}", "resubmit wrong"):
            check(line, 1)
        check(f"diff {LONG} wrong", 1)
        check(f"history {LONG}")
        check(f"inspect {model}")
        check(f"inspect {server.fleet().job('wrong').report().results[0].artifact}")
        check("explain wrong", 1)
        for command in ("fetch", "trace", "repro"):
            check(f"{command} wrong --out {LONG}.{command}")
        node = server.fleet().nodes()[0].name
        for line in ("", f"drain {node}", f"restore {node}", f"check {node}/cpu", f"bundle {LONG}"):
            check(f"devices {line}")
        for line in (f"create {LONG}", "list", f"revoke {LONG}"):
            check(f"token {line}")
        check(f"webhook add {LONG} {receiver.url} {label}")
        check(f"webhook test {LONG}", 1)
        for line in ("webhook list", f"webhook remove {LONG}", "pin wrong", "gc --older-than 1d"):
            check(line)
        for line in ("unpin wrong", "toolchain list", "toolchain releases"):
            check(line)
        # These need another build of IREE or another machine, so only their refusals are seen.
        for line in (f"toolchain add mine {LONG}", f"toolchain remove {LONG}", "node"):
            check(line, 2)
        check(f"bisect {model} --good {LONG} --bad 3.14.0", 2)
    check("doctor", env={})

    (port,) = free_ports(1)
    serving = start(tmp_path, "serve", "--executor=local", f"--port={port}")
    eventually(lambda: answers(f"http://127.0.0.1:{port}/readyz"))
    serving[0].terminate()
    too_wide["serve"] = [each for each in lines_of(*serving) if cell_len(each) > 80]
    assert {line: wide for line, wide in too_wide.items() if wide} == {}
    assert {path for each in COMMANDS.values() for path in each} - tried == {"serve"}


def test_a_large_job_shows_its_causes_and_what_to_run_and_a_pipe_gets_its_rows(cli, tmp_path):
    cases = (
        f'[[program.case]]\nname = "{LONG}{n}"\ninputs = "2xf32=1"\nexpect = "2xf32={2 + n % 2}"\n'
        for n in range(120)
    )
    (tmp_path / "add.mlir").write_text(adds(1.0))
    (tmp_path / "job.toml").write_text(f'[[program]]\nsource = "add.mlir"\n{"".join(cases)}')
    assert len(cli("run", "job.toml", "--target=vmvx").stdout.splitlines()) > 120
    lines = lines_of(*start(tmp_path, "show", "job"))
    assert (lines[0], len(lines) < 20) == ("60 × mismatch at verify: wrong values", True)
    assert any("ireefleet explain" in line for line in lines[-3:])
    assert (
        max(map(cell_len, lines))
        <= 80
        < max(map(cell_len, lines_of(*start(tmp_path, "show", "job", columns=200))))
    )


def test_bash_completes_commands_options_and_jobs(cli, tmp_path):
    (tmp_path / "a.mlir").write_text(adds(1.0))
    for name in ("nightly", "night $(touch ran)"):
        cli("submit", "a.mlir", "--name", name)
    script = f"""source <({IREEFLEET} --show-completion bash)
    PATH=$(dirname {IREEFLEET}):$PATH
    for line in 'ex' 'run --base' 'show nig' 'devices dr' 'run --target vu'; do
      COMP_WORDS=(ireefleet $line); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
      _ireefleet; echo "${{COMPREPLY[*]}}"
    done"""
    done = cli("-c", script, program="bash")
    assert done.stdout.split("\n")[:-1] == ["explain", "--baseline", "nightly", "drain", "vulkan"]

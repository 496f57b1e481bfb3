import pytest

from ireefleet_jobs.base.errors import SpecError
from ireefleet_jobs.spec.attachments import read_attachments

BOARD = '[[device]]\nname = "pi5"\nvia = "ssh"\nhost = "pi5.lab"\n'


def read(tmp_path, text):
    (path := tmp_path / "boards.toml").write_text(text)
    return read_attachments(path)


def test_the_nodes_paths_are_beside_the_file_and_the_boards_are_in_its_home(tmp_path):
    emulator = '[[device]]\nname = "rv"\nvia = "QEMU"\narch = "riscv64"\ntools = "rv/bin"'
    board, qemu = read(tmp_path, f'{BOARD}tools = "~/iree"\nssh_config = "config"\n{emulator}')
    assert (board.tools, board.ssh_config) == ("iree", str(tmp_path / "config"))
    assert qemu.tools == str(tmp_path / "rv/bin")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "attaches nothing"),
        (BOARD.replace("pi5.lab", "-oProxyCommand=x"), "boards.toml:4.*one host"),
        (BOARD.replace("pi5.lab", "pi5 -p 22"), "one host"),
        (BOARD.replace("host", "hots"), "Did you mean 'host'"),
        (BOARD.replace('host = "pi5.lab"', ""), "needs a host"),
        (BOARD.replace('"pi5"', '"../pi5"'), "letters, digits"),
        (BOARD + 'cpu = "max"', 'boards.toml:5.*goes with via = "qemu"'),
        (BOARD * 2, "two devices are named pi5"),
        ('[[device]]\nname = "q"\nvia = "qemu"', "needs arch"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(SpecError, match=message):
        read(tmp_path, text)

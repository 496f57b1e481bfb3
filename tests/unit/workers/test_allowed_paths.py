"""What the policy allows a child, read from its rules. No child is started."""

import json
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

from ireefleet import RequestError
from ireefleet.base.confining import require_confinement
from ireefleet.base.settings import Settings
from ireefleet_jobs.base.confinement import ConfinementMode, Grants
from ireefleet_workers.children.process import child_environment
from ireefleet_workers.children.protection import ConfinementPolicy


def allowed_among(paths, **options):
    confinement = ConfinementPolicy(ConfinementMode.DEFAULT, **options).for_child([])
    rules = [*confinement.readable, *confinement.writable]
    return [path for path in paths if any(map(Path(path).is_relative_to, rules))]


def test_a_node_that_runs_as_root_keeps_the_machines_secrets():
    secrets = [
        *("/etc/shadow", "/etc/ssh/ssh_host_ed25519_key", "/etc/ssl/private/a.key"),
        *("/etc/pip.conf", "/etc/environment", "/etc/kubernetes/admin.conf", "/var/lib/postgresql"),
        *("/proc/cmdline", "/proc/1/cmdline", "/proc/keys", "/sys/firmware", "/dev/sda"),
        *("/usr/local/etc/a.conf", "/usr/src/app/.env", f"{sys.prefix}/pip.conf"),
    ]
    assert allowed_among([*secrets, "/etc/ld.so.cache"]) == ["/etc/ld.so.cache"]


def test_a_driver_is_allowed_where_its_variable_or_its_manifest_says(tmp_path, monkeypatch):
    for name in ("loader", "driver", "other", "user"):
        (tmp_path / name).mkdir()
    manifest = tmp_path / "icd.json"
    manifest.write_text(json.dumps({"ICD": {"library_path": "./driver/libvulkan_x.so"}}))
    monkeypatch.setenv("VK_DRIVER_FILES", str(manifest))
    monkeypatch.setenv("IREE_HAL_VULKAN_LIBVULKAN_PATH", f"{tmp_path}/loader")
    monkeypatch.setenv("HOME", f"{tmp_path}/user")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}/user:")
    allowed = allowed_among(sorted(tmp_path.iterdir()))
    assert [path.name for path in allowed] == ["driver", "icd.json", "loader"]


def test_children_learn_where_the_vulkan_loader_is(monkeypatch):
    monkeypatch.setenv("IREE_HAL_VULKAN_LIBVULKAN_PATH", "/opt/loader")
    assert child_environment()["IREE_HAL_VULKAN_LIBVULKAN_PATH"] == "/opt/loader"


def test_a_package_that_setuptools_maps_is_allowed_but_not_its_project(tmp_path, monkeypatch):
    """The package is on no path. A loaded module stands in for setuptools' import hook."""
    (package := tmp_path / "project/src/mapped").mkdir(parents=True)
    (package / "__init__.py").touch()
    (record := tmp_path / "site/mapped-1.dist-info").mkdir(parents=True)
    (record / "direct_url.json").write_text('{"dir_info": {"editable": true}}')
    (record / "top_level.txt").write_text("mapped\n")
    spec = spec_from_file_location("mapped", package / "__init__.py")
    monkeypatch.setitem(sys.modules, "mapped", module_from_spec(spec))
    monkeypatch.syspath_prepend(record.parent)
    assert allowed_among([package, tmp_path / "project/.env"]) == [package]


def test_no_grant_opens_the_fleets_own_files(tmp_path):
    (home := tmp_path / "home/node").mkdir(parents=True)
    (data := tmp_path / "data").mkdir()
    grants = Grants.parse(f"write:{tmp_path},read:{home},read:{home.parent}")
    assert allowed_among([data, home], private=[str(home.parent)], grants=grants) == [data]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("/data", "Write read:PATH"),
        ("read:", "Write read:PATH"),
        ("read:{}/absent", "does not exist"),
        ("write:{}", "the fleet's home"),
    ],
)
def test_a_grant_that_cannot_work_is_refused(tmp_path, text, message):
    with pytest.raises(RequestError, match=message):
        require_confinement(Settings(tmp_path, grants=Grants.parse(text.format(tmp_path))))

import pytest

from ireefleet_jobs.devices import Code, Device, Needs, Node
from ireefleet_jobs.flags import check_flag, layer, split_flags, value_of
from ireefleet_jobs.matching import explain_lack, sites_for
from ireefleet_jobs.targets import Aim
from ireefleet_workers.probe import gpu_device

# A Zen 4 whose hypervisor hides AVX-512.
CPU = Device(
    id="n/cpu",
    kind="cpu",
    name="EPYC",
    arch="znver4",
    uri="local-task",
    physical="cpu",
    facts={"machine": "x86_64", "feature_changes": "-avx512f"},
    features=frozenset({"avx2"}),
)


def nvidia(capability):
    listed = {"path": "GPU-ab-cd", "name": "GPU", "facts": {"gpu-compute-capability": capability}}
    return gpu_device("n", "cuda", listed)


def nodes(*devices):
    return [Node(name="n", slots=2, memory=1, devices=devices, software={})]


def test_a_later_flag_replaces_an_earlier_one_of_its_name():
    assert layer(["--a=1", "--b"], ["--c", "-a=2"], ["--b=false"]) == ("--c", "-a=2", "--b=false")


def test_flags_may_be_written_as_on_a_command_line():
    assert split_flags(["--a=1 --b", "--c", "2", "--d=x y"]) == ["--a=1", "--b", "--c=2", "--d=x y"]


@pytest.mark.parametrize("flag", ["--load=x.so", "-o=x", "--some-file=/etc/x", "--dump-to=../x"])
def test_a_flag_that_would_escape_the_key_is_refused(flag):
    with pytest.raises(ValueError, match=flag.partition("=")[0]):
        check_flag(flag)


@pytest.mark.parametrize(
    "flags", [[], ["--iree-llvmcpu-target-cpu=host"], ["--iree-llvmcpu-target-cpu-features=host"]]
)
def test_host_means_the_device_that_will_run_the_code(flags):
    resolved = Aim.of("cpu", None, flags).compiler_flags(CPU)
    assert value_of(resolved, "--iree-llvmcpu-target-cpu") == "znver4"
    assert value_of(resolved, "--iree-llvmcpu-target-cpu-features") == "-avx512f"


def test_flags_decide_the_device_and_the_architecture():
    aim = Aim.of("cpu", None, ["--iree-hal-target-backends=cuda", "--iree-cuda-target=sm_86"])
    assert (aim.backend.kind, aim.arch) == ("cuda", "sm_86")
    assert value_of(aim.compiler_flags(None), "--iree-hal-target-device") is None


def test_a_gpu_that_iree_does_not_know_gets_the_newest_ptx_below_it():
    assert "--iree-cuda-target=sm_89" in Aim.of("cuda", None, []).compiler_flags(nvidia("9.0"))


def test_ptx_goes_only_to_a_gpu_that_is_as_new():
    needs = Needs(code=Code(kind="cuda", arch="sm_80"))
    assert sites_for(needs, nodes(nvidia("9.0")))
    assert not sites_for(needs, nodes(nvidia("7.5")))
    assert "is sm_75" in explain_lack(needs, nodes(nvidia("7.5")))


def test_cpu_code_goes_only_where_its_features_are():
    def needs(*features):
        return Needs(code=Code(kind="cpu", machine="x86_64", features=features))

    assert sites_for(needs("avx2", "mwaitx"), nodes(CPU))
    assert not sites_for(needs("avx2", "avx512f"), nodes(CPU))
    assert "lacks avx512f" in explain_lack(needs("avx512f"), nodes(CPU))

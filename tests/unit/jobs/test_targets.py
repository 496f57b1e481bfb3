import pytest

from ireefleet_jobs.devices.inventory import CodeTarget, Device, KnownArch, Needs, Node
from ireefleet_jobs.iree.backends import CompileTarget
from ireefleet_jobs.iree.flags import check_flag, layer, split_flags, value_of
from ireefleet_jobs.planning.matching import explain_lack, placements_for
from ireefleet_workers.machine.probe import gpu_device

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


def nvidia(capability, cuda="13.0"):
    facts = {"gpu-compute-capability": capability, "driver-max-cuda-version": cuda}
    return gpu_device("n", "cuda", {"path": "GPU-ab-cd", "name": "GPU", "facts": facts})


def vulkan(name):
    facts = {"vendor_id": "0x10de"}
    return gpu_device("n", "vulkan", {"path": "GPU-ab", "name": name, "facts": facts})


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
    resolved = CompileTarget.of("cpu", None, flags).compiler_flags(CPU)
    assert value_of(resolved, "--iree-llvmcpu-target-cpu") == "znver4"
    assert value_of(resolved, "--iree-llvmcpu-target-cpu-features") == "-avx512f"


def test_flags_decide_the_device_and_the_architecture():
    compile_target = CompileTarget.of(
        "cpu", None, ["--iree-hal-target-backends=cuda", "--iree-cuda-target=sm_86"]
    )
    assert (compile_target.backend.kind, compile_target.arch) == ("cuda", "sm_86")
    assert value_of(compile_target.compiler_flags(None), "--iree-hal-target-device") is None


def test_the_compiler_is_asked_for_a_gpus_own_architecture_first_and_then_for_older_ones():
    assert CompileTarget.of("cuda", None, []).candidates(nvidia("9.0"))[:3] == (
        "sm_90",
        "sm_89",
        "sm_87",
    )
    assert CompileTarget.of("cuda", "sm_90a", []).candidates(None)[:3] == (
        "sm_90a",
        "sm_90",
        "sm_89",
    )
    assert CompileTarget.of("cuda", None, ["--iree-cuda-target=sm_90"]).candidates(None) == (
        "sm_90",
    )


@pytest.mark.parametrize(
    ("cuda", "feature"),
    [("11.8", "+ptx78"), ("12.2", "+ptx82"), ("12.6", "+ptx85"), ("12.8", None), ("13.0", None)],
)
def test_ptx_is_no_newer_than_the_driver_loads(cuda, feature):
    known = KnownArch(name="sm_90", code=CodeTarget(kind="cuda", arch="sm_90", features=("ptx87",)))
    flags = CompileTarget.of("cuda", None, []).compiler_flags(gpu := nvidia("9.0", cuda), known)
    assert value_of(flags, "--iree-cuda-target") == "sm_90"
    assert value_of(flags, "--iree-cuda-target-features") == feature
    assert bool(placements_for(Needs(code=known.code), nodes(gpu))) == (feature is None)


@pytest.mark.parametrize(
    ("arch", "fitting"),
    [("sm_90", "9.0 10.0 10.3 12.0"), ("sm_90a", "9.0"), ("sm_100f", "10.0 10.3")],
)
def test_code_for_one_architecture_or_family_goes_to_no_later_gpu(arch, fitting):
    needs, gpus = (
        Needs(code=CodeTarget(kind="cuda", arch=arch)),
        ["8.9", "9.0", "10.0", "10.3", "12.0"],
    )
    assert [gpu for gpu in gpus if placements_for(needs, nodes(nvidia(gpu)))] == fitting.split()


@pytest.mark.parametrize("arch", [None, "host"])
def test_vulkan_is_built_for_the_devices_own_target_which_goes_to_no_older_gpu(arch):
    ada, turing = vulkan("NVIDIA GeForce RTX 4090"), vulkan("Tesla T4")
    candidates = CompileTarget.of("vulkan", arch, []).candidates(ada)
    assert (candidates[0], candidates[-1]) == ("sm_89", "vp_android_baseline_2022")
    assert CompileTarget.of("vulkan", arch, []).arch_on(None) == "vp_android_baseline_2022"
    sites = placements_for(Needs(code=CodeTarget(kind="vulkan", arch="sm_89")), nodes(ada, turing))
    assert [site.device for site in sites] == [ada]


def test_vulkan_code_for_an_unknown_card_of_nvidias_gets_the_workaround():
    unknown, target = vulkan("NVIDIA GeForce GTX 1080"), CompileTarget.of("vulkan", None, [])
    assert "vulkan_target" not in unknown.facts
    arch = target.candidates(unknown)[0]
    assert target.backend.workarounds(arch) == ("--iree-vulkan-dispatch-abi=bda",)
    assert placements_for(Needs(code=CodeTarget(kind="vulkan", arch=arch)), nodes(unknown))


def test_ptx_goes_only_to_a_gpu_that_is_as_new():
    needs = Needs(code=CodeTarget(kind="cuda", arch="sm_80"))
    assert placements_for(needs, nodes(nvidia("9.0")))
    assert not placements_for(needs, nodes(nvidia("7.5")))
    assert "is sm_75" in explain_lack(needs, nodes(nvidia("7.5")))


def test_cpu_code_goes_only_where_its_features_are():
    def needs(*features):
        return Needs(code=CodeTarget(kind="cpu", machine="x86_64", features=features))

    assert placements_for(needs("avx2", "mwaitx"), nodes(CPU))
    assert not placements_for(needs("avx2", "avx512f"), nodes(CPU))
    assert "lacks avx512f" in explain_lack(needs("avx512f"), nodes(CPU))

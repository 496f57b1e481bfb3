"""What sanitizers, drivers and package indexes really say, and a cache that holds weights."""

import pytest

from ireefleet_workers.attempts import blobs
from ireefleet_workers.attempts.toolchains import _UNREACHABLE
from ireefleet_workers.base.sanitizers import sanitizer_failure
from ireefleet_workers.sessions.session import refusal

ADDRESS = """=================================================================
==71==ERROR: AddressSanitizer: heap-use-after-free on address 0x602000000010 at pc 0x55 bp 0x7f
READ of size 4 at 0x602000000010 thread T0
    #0 0x7f2c in __interceptor_memcpy ../../src/libsanitizer/common.inc:827
    #1 0x55d1 in (anonymous namespace)::fold(mlir::Operation*, int) /src/Fold.cpp:12:3
    #2 0x55d2 in iree_vm_invoke /src/invocation.c:80
"""
THREAD = """WARNING: ThreadSanitizer: data race (pid=9)
  Write of size 4 at 0x7b04 by thread T1:
    #0 iree_task_retire /src/task.c:31 (iree-run-module+0x12)
    #1 <null> <null> (libtsan.so.2+0x33)
"""
LEAK = """==5==ERROR: LeakSanitizer: detected memory leaks

Direct leak of 8 byte(s) in 1 object(s) allocated from:
    #0 0x7f in __interceptor_malloc asan_malloc_linux.cpp:69
    #1 0x55  (/build/iree-run-module+0x11aa)
    #2 0x55 in main /src/main.c:3
"""
UNDEFINED = "/src/hal/buffer.c:40:9: runtime error: signed integer overflow: 2147483647 + 1\n"


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (ADDRESS, "AddressSanitizer: heap-use-after-free in fold ← iree_vm_invoke"),
        (THREAD, "ThreadSanitizer: data race in iree_task_retire"),
        (LEAK, "LeakSanitizer: detected memory leaks in main"),
        (UNDEFINED, "UndefinedBehaviorSanitizer: signed integer overflow in buffer.c:40"),
    ],
)
def test_a_sanitizers_report_is_a_crash_with_its_first_frames(output, cause):
    failure = sanitizer_failure("The program", output)
    assert (failure.code, failure.cause) == ("crash", cause)


@pytest.mark.parametrize(
    "output",
    [
        "==3==LeakSanitizer has encountered a fatal error.",
        "==3==ERROR: AddressSanitizer failed to allocate 0xdfff0001000 bytes: 12",
        'a.mlir:1:2: error: unexpected\n  %0 = "ERROR: AddressSanitizer: SEGV on x"',
    ],
)
def test_a_sanitizers_own_trouble_or_a_quote_is_no_report(output):
    assert sanitizer_failure("The program", output) is None


def test_a_kernel_that_is_too_large_to_launch_is_no_lack_of_memory():
    statuses = ("CUDA_ERROR_OUT_OF_MEMORY", "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")
    codes = [refusal(f"RESOURCE_EXHAUSTED; {each}").failure.code for each in statuses]
    assert codes == ["memory_refused", "refused"]


def test_a_gpu_too_full_for_vulkan_to_open_is_short_of_memory_and_not_faulty():
    """As an H100 said it, with driver 580."""
    status = "FAILED_PRECONDITION; [vkCreateDevice] VK_ERROR_INITIALIZATION_FAILED"
    assert refusal(f"Error creating device: {status}").failure.code == "memory_refused"


def test_an_index_that_fails_is_not_one_that_lacks_the_release():
    said = "Could not fetch URL https://index.example/iree/: {} Client Error: x - skipping"
    assert [bool(_UNREACHABLE.search(said.format(code))) for code in (403, 404)] == [True, False]


@pytest.mark.parametrize(("large_from", "is_kept"), [(1000, True), (10_000, False)])
def test_weights_beyond_the_caches_capacity_stay_for_the_next_job(
    tmp_path, monkeypatch, large_from, is_kept
):
    monkeypatch.setattr(blobs, "_LARGE", large_from)
    cache = blobs.BlobCache(tmp_path, capacity=100)
    (path := cache.staging_path()).write_bytes(bytes(5000))
    cache.unpin([digest := cache.adopt(path)])
    assert cache.has(digest) == is_kept

"""List the devices of one of IREE's drivers."""

import ctypes
import os
import re

from iree._runtime_libs import _runtime as rt

from ireefleet_workers.runner.wire import Buffer, Header, RefusedError


def list_devices(request: Header, _: list[bytearray]) -> tuple[Header, list[Buffer]]:
    name = request["driver"]
    if name not in rt.HalDriver.query():
        raise RefusedError("this build of IREE's runtime has no such driver")
    try:
        driver = rt.get_cached_hal_driver(name)
        listed = driver.query_available_devices()
    except (RuntimeError, ValueError) as error:
        raise RefusedError(str(error)) from None
    devices = []
    for index, device in enumerate(listed):
        dump = driver.dump_device_info(device["device_id"])
        facts = dict(reversed(re.findall(r"^[- ]*([\w-]+): *(.*\S)", dump, re.MULTILINE)))
        if name in ("cuda", "hip"):  # As Ray numbers GPUs: by their place before any were hidden.
            mask = os.environ.get(f"{name.upper()}_VISIBLE_DEVICES", "").split(",")
            facts["index"] = mask[index].strip() if index < len(mask) and mask[0] else str(index)
        if name == "cuda":
            facts |= _nvml_facts(device["path"])
        if name == "hip":
            facts["pci_address"] = _hip_pci_address(facts.get("amdhip64_dylib_path"), index)
        devices.append({"path": device["path"], "name": device["name"], "facts": facts})
    return {"devices": devices}, []


def _hip_pci_address(library: str | None, index: int) -> str:
    """IREE does not tell it, so this asks the library that IREE has loaded."""
    address = ctypes.create_string_buffer(32)
    try:
        ctypes.CDLL(library or "libamdhip64.so").hipDeviceGetPCIBusId(address, len(address), index)
    except (OSError, AttributeError):
        return ""
    return address.value.decode().lower()


def _nvml_facts(uuid: str) -> dict[str, str]:
    try:
        import pynvml
    except ImportError:
        return {}
    try:
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        return {
            "gpu-compute-capability": "{}.{}".format(
                *pynvml.nvmlDeviceGetCudaComputeCapability(gpu)
            ),
            "memory": str(pynvml.nvmlDeviceGetMemoryInfo(gpu).total),
            "driver": pynvml.nvmlSystemGetDriverVersion(),
        }
    except pynvml.NVMLError:
        return {}

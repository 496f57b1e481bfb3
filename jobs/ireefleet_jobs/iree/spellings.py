"""Spellings from older releases of IREE, translated to today's with a warning."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ireefleet_jobs.iree.flags import name_of

_FLAG_PREFIXES = {
    "--iree-llvm-": "--iree-llvmcpu-",
    "--iree-flow-demote-": "--iree-input-demote-",
    "--iree-flow-promote-": "--iree-input-promote-",
    "--iree-mhlo-demote-": "--iree-input-demote-",
    "--iree-hip-target": "--iree-rocm-target",
}
_FLAGS = {
    "--iree-input-type=mhlo": "--iree-input-type=stablehlo",
    "--iree-mhlo-demote-i64-to-i32=false": "",
    "--iree-hal-target-backends=dylib-llvm-aot": "--iree-hal-target-backends=llvm-cpu",
}
_DRIVERS = {"interpreter": "local-task", "dylib": "local-sync"}
LOCAL_DRIVERS = ("local-task", "local-sync")
OTHER_DEVICE_NAMES = {
    **dict.fromkeys((*_DRIVERS, *LOCAL_DRIVERS, "llvm-cpu"), "cpu"),
    "vulkan-spirv": "vulkan",
    "hip": "rocm",
}
"""IREE's own words for our kinds of device."""


def respelled(flag: str, known: Collection[str]) -> str:
    """One of today's flags for an older compiler, in the spelling that it knows, if it has one."""
    older = (
        flag.replace(new, old, 1) for old, new in _FLAG_PREFIXES.items() if flag.startswith(new)
    )
    return next((each for each in (flag, *older) if name_of(each) in known), flag)


@dataclass
class FlagTranslator:
    """Collects what the spellings of one target or program came to."""

    warnings: list[str] = field(default_factory=list)
    driver: str | None = None

    def flag(self, flag: str) -> str:
        """Today's spelling, which is empty where nothing needs saying to the compiler."""
        name, equals, value = name_of(flag), *flag.partition("=")[1:]
        if name in ("--driver", "--device") and value in (*_DRIVERS, *LOCAL_DRIVERS):
            self.device(value)
            return ""
        today = _FLAGS.get(spelled := name + equals + value)
        for old, new in _FLAG_PREFIXES.items() if today is None else ():
            if name.startswith(old):
                today = spelled.replace(old, new, 1)
        if today is None:
            return flag
        advice = f"Write {today}." if today else "It is the default now: remove it."
        self.warnings.append(f"{flag} is an older spelling. {advice}")
        return today

    def device(self, word: str) -> str:
        """Our kind of device for a word, which may also choose the CPU's driver."""
        if word in _DRIVERS:
            self.warnings.append(f"The driver {word} is an older spelling. Write {_DRIVERS[word]}.")
        if _DRIVERS.get(word, word) in LOCAL_DRIVERS:
            self.driver = _DRIVERS.get(word, word)
        return OTHER_DEVICE_NAMES.get(word, word)

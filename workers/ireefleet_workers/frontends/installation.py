"""Tell an installed package that does not load, which is the node's fault, from a user's error."""

import site
import sysconfig
import traceback
from pathlib import Path

from ireefleet_workers.runner.wire import BrokenInstallationError, with_causes


def require_sound_packages(error: BaseException) -> None:
    """Raise `BrokenInstallationError` if the error came of loading an installed package."""
    causes = list(with_causes(error))
    if any(isinstance(each, PermissionError | MemoryError) for each in causes):
        return  # The package may be sound, and only denied something.
    for cause in reversed(causes):
        if package := _failed_to_load(cause):
            traceback.print_exception(error)
            said = str(cause).strip().partition("\n")[0].rstrip(".")
            raise BrokenInstallationError(
                f"the installed {package} does not load: {type(cause).__name__}: {said}. "
                "Install a version of it that fits the other packages"
            ) from None


def _failed_to_load(error: BaseException) -> str:
    """The installed package whose module was being run, if no user's code ran inside that."""
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    library = sysconfig.get_path("stdlib")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        folder = next(filter(file.is_relative_to, installed), None)
        if folder and frame.name == "<module>":
            return file.relative_to(folder).parts[0].removesuffix(".py")
        is_python_itself = file.is_relative_to(library) or not file.is_absolute()
        if not (folder or is_python_itself or file.parent == Path(__file__).parent):
            return ""
    return ""

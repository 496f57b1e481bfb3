"""Expected outputs that a suite gives by URL. The client fetches each once, and keeps it."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import platformdirs

from ireefleet.base.saving import replacing
from ireefleet_jobs.base.errors import FleetError
from ireefleet_jobs.tensors.files import read_type
from ireefleet_jobs.tensors.types import MAX_TENSOR_BYTES
from ireefleet_workers.base.privacy import make_private_folder

_TIMEOUT = 20


@dataclass(frozen=True)
class Download:
    """Stands for a tensor in a case, until the case is known to run."""

    url: str


class DownloadError(Exception):
    pass


@dataclass
class Downloader:
    _unreachable: dict[str, str] = field(default_factory=dict)
    """By host, so that a suite waits for one timeout and not for one in each case."""

    def fetch(self, download: Download) -> Path:
        url, name = download.url, hashlib.sha256(download.url.encode()).hexdigest()
        path = platformdirs.user_cache_path("ireefleet") / "downloads" / f"{name}.npy"
        try:
            if not path.exists():
                self._write(url, path)
            return path
        except (OSError, ValueError, FleetError) as error:
            raise DownloadError(
                f"The expected output {url} cannot be had: {str(error).rstrip('.')}. So nothing "
                "was checked. Try again later, or put a file of that name in the case's folder."
            ) from None

    def _write(self, url: str, path: Path) -> None:
        import httpx

        if said := self._unreachable.get(host := urlsplit(url).netloc):
            raise OSError(said)
        make_private_folder(path.parent)
        try:
            with httpx.stream("GET", url, follow_redirects=True, timeout=_TIMEOUT) as response:
                if not response.is_success:
                    raise OSError(
                        f"the server says {response.status_code} {response.reason_phrase}"
                    )
                with replacing(path) as file:
                    for chunk in response.iter_bytes():
                        file.write(chunk)
                        if file.tell() > MAX_TENSOR_BYTES + (1 << 20):
                            raise ValueError("it is larger than a tensor may be")
                    file.flush()
                    with Path(file.name).open("rb") as written:
                        read_type(written, "npy")  # A login page must not be kept for good.
        except (httpx.ConnectError, httpx.TimeoutException) as error:
            self._unreachable[host] = f"{host} does not answer ({error})"
            raise OSError(self._unreachable[host]) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise OSError(str(error)) from None

"""Fetch `hf:ORG/NAME[@REVISION]` and `hf:ORG/NAME/PATH` into Hugging Face's own cache."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ireefleet_jobs.base.errors import suggest
from ireefleet_jobs.spec.frontends import (
    FRONTENDS,
    HUB_CONFIG,
    HUB_PREFIX,
    frontend_of,
    install_command,
    split_source,
)

_SPELLING = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^/]+))?(?:/([^@]+))?(?:@(.+))?")
_WEIGHTS = (r"model(-\d+-of-\d+)?\.safetensors", r"pytorch_model(-\d+-of-\d+)?\.bin")
_DATA_SUFFIXES = tuple(s for each in FRONTENDS.values() if each.is_only_data for s in each.suffixes)
_DATA_FORMATS = " or ".join(_DATA_SUFFIXES)


def weights_among(names: list[str]) -> list[str]:
    """The weights in the best format that a model has, with what else loading it needs."""
    for kind in _WEIGHTS:
        if weights := [name for name in names if re.fullmatch(rf"{kind}(\.index\.json)?", name)]:
            return [*{"preprocessor_config.json"}.intersection(names), *sorted(weights)]
    return []


@dataclass(frozen=True)
class HubSource:
    repository: str
    revision: str | None
    file: str

    @staticmethod
    def parse(source: str) -> "HubSource":
        match = _SPELLING.fullmatch(source.removeprefix(HUB_PREFIX).strip().strip("/"))
        if not match:
            raise ValueError(
                f"write {source!r:.80} as hf:ORG/NAME, such as hf:distilbert/distilgpt2. "
                "@REVISION or /PATH may follow. A folder of yours needs no hf: before it."
            )
        return HubSource(match[1], match[2] or match[4], match[3] or "")

    @property
    def name(self) -> str:
        model = self.repository.rpartition("/")[2]
        return f"{model}/{self.file.rpartition('.')[0] or self.file}" if self.file else model

    def require_only_data(self, stated_frontend: str | None) -> None:
        """Refuse a file of a format that can carry code, before it is fetched.

        No loader's safe mode is relied on: a `.pt2` file alone has code in its pickles, its
        guards and its sizes, and MLIR can hold native objects.
        """
        if not self.file:
            return
        frontend = frontend_of(split_source(self.file)[0])
        if not frontend.is_only_data:
            raise ValueError(
                f"{self.file} is of a kind that can hold code, and code from a hub is never run. "
                f"Name the model as hf:{self.repository}, or one of its {_DATA_FORMATS} files. If "
                f"you trust the author, run `{self._download_command}` and give that copy."
            )
        if stated_frontend not in (None, frontend.name):
            raise ValueError(f"{self.file} from a hub is read as {frontend.name}. Drop `frontend`.")

    @property
    def _download_command(self) -> str:
        revision = ["--revision", self.revision] if self.revision else []
        file = split_source(self.file)[0]
        return shlex.join(["hf", "download", self.repository, file, *revision, "--local-dir", "."])

    def fetch(self) -> tuple[list[Path], str]:
        """Fetch its files, the model's file or config first, and give them with its full name."""
        try:
            import huggingface_hub as hub
        except ImportError:
            raise ValueError(f"this needs an extra. Run: {install_command('hf')}") from None
        with self._in_plain_words():
            first = self.file or HUB_CONFIG
            path = Path(hub.hf_hub_download(self.repository, first, revision=self.revision))
            snapshot = path.parents[first.count("/")]
            commit, paths = snapshot.name, [path]
            for name in self._companions(path, commit, snapshot):
                paths.append(Path(hub.hf_hub_download(self.repository, name, revision=commit)))
        pinned = f"{HUB_PREFIX}{self.repository}@{commit}"
        return paths, f"{pinned}/{self.file}" if self.file else pinned

    def _companions(self, first: Path, commit: str, snapshot: Path) -> list[str]:
        if not self.file:
            self._refuse_remote_code(first)
        names = self._names(commit, snapshot)
        if self.file:  # ONNX keeps large weights beside the model.
            return [name for name in names if name.startswith((f"{self.file}_", f"{self.file}."))]
        if not (weights := weights_among(names)):
            raise ValueError(f"{self.repository} has no weights for PyTorch. {self._advice(names)}")
        return weights

    def _names(self, commit: str | None, snapshot: Path | None = None) -> list[str]:
        """List a commit's files, or with no network, those that the cache has."""
        import huggingface_hub as hub

        try:
            info = hub.model_info(self.repository, revision=commit)
            return [each.rfilename for each in info.siblings or ()]
        except (OSError, hub.errors.HTTPError):
            if snapshot is None:
                return []
            return [str(each.relative_to(snapshot)) for each in snapshot.rglob("*")]

    def _refuse_remote_code(self, config_path: Path) -> None:
        """Refuse a model that needs its own code before we fetch its weights, if we can tell."""
        config = json.loads(config_path.read_bytes())
        if not config.get("auto_map"):
            return
        try:
            from transformers import CONFIG_MAPPING
        except ImportError:
            return
        if config.get("model_type") not in CONFIG_MAPPING:
            raise ValueError(
                f"{self.repository} needs code from its own repository, which is never run. If "
                "you trust it, build the model in a Python file and give that as file.py:Name."
            )

    def _advice(self, names: list[str]) -> str:
        if self.file and names:
            return suggest(self.file, names)
        models = [name for name in names if name.endswith(_DATA_SUFFIXES)]
        return f"Name one of its files, as in hf:{self.repository}/{next(iter(models), 'PATH')}."

    @contextmanager
    def _in_plain_words(self) -> Iterator[None]:
        from huggingface_hub import errors

        name = self.repository
        try:
            yield
        except errors.GatedRepoError:
            raise ValueError(
                f"{name} is gated. Accept its terms on its page at Hugging Face, and sign in "
                "with `hf auth login` or by setting HF_TOKEN."
            ) from None
        except errors.RevisionNotFoundError:
            raise ValueError(f"{name} has no revision {self.revision}. Check it.") from None
        except errors.RepositoryNotFoundError:
            raise ValueError(
                f"Hugging Face has no model {name}, or it is private. Check the name, or sign in "
                "with `hf auth login`."
            ) from None
        except errors.RemoteEntryNotFoundError:
            advice = self._advice(self._names(self.revision))
            raise ValueError(f"{name} has no {self.file or HUB_CONFIG}. {advice}") from None
        except (OSError, errors.HTTPError) as error:
            said = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ValueError(
                f"{name} cannot be fetched, and is not in the cache: {said.rstrip('.')}. Check its "
                "name and the network, or give a folder that holds it."
            ) from None

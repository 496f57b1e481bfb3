"""The names in a job: each is unique, and each that is referred to exists."""

from collections.abc import Iterable, Sequence

from ireefleet_jobs.base.errors import SpecError, suggest


def require_unique(noun: str, names: Sequence[str | None]) -> None:
    seen = set()
    for index, name in enumerate(names):
        if name is not None and name in seen:
            raise SpecError(f"two {noun}s are called '{name}'. Give one a `name`.", (noun, index))
        seen.add(name)


def require_baselines(noun: str, names: Sequence[str], baselines: Sequence[str | None]) -> None:
    free = dict.fromkeys(name for name, own in zip(names, baselines, strict=False) if not own)
    for index, baseline in enumerate(baselines):
        if baseline and baseline not in free:
            problem = f"'{baseline}' must be a {noun} that has no `against` itself."
            raise SpecError(f"{problem} {suggest(baseline, free)}", (noun, index, "against"))


def require_targets(key: str, names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise SpecError(f"there is no target '{name}'. {suggest(name, known)}", (key,))

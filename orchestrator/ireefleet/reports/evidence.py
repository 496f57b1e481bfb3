"""A close look at one failure: the source at its diagnostic, and where its outputs differ."""

import io
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from ireefleet_jobs.base.text import shorten
from ireefleet_jobs.protocol.building import CompileRequest
from ireefleet_jobs.protocol.records import TaskRecord, deciding_task
from ireefleet_jobs.protocol.running import VerifyRequest
from ireefleet_jobs.results.evidence import Excerpt, MismatchGrid, WrongElement
from ireefleet_jobs.results.report import Result
from ireefleet_jobs.tensors.comparison import Bounds, bounds_for, excess_of, precision_of
from ireefleet_jobs.tensors.literals import show_element
from ireefleet_jobs.tensors.sources import IgnoredOutput, Opener
from ireefleet_jobs.tensors.types import Array, TensorType

_CONTEXT = 4
_LARGEST_SOURCE = 64 << 20
_MOST_ELEMENTS = 4 << 20
_GRID = (24, 64)
_MOST_PICTURES, _MOST_LISTED = 4, 8


def excerpt_of(result: Result, work: Sequence[TaskRecord], open: Opener) -> Excerpt | None:
    request, compiled = deciding_task(CompileRequest, result.step, work)
    place = compiled.failure.location if compiled and compiled.failure else None
    if not (request and place and place.line and place.file in request.files):
        return None
    line = place.line
    with open(request.files[place.file]) as file:
        text = io.BytesIO(file.read(_LARGEST_SOURCE))
    near = islice(enumerate(text, start=1), max(0, line - 1 - _CONTEXT), line + _CONTEXT)
    lines = [(n, shorten(each[:2000].decode(errors="replace").rstrip(), 400)) for n, each in near]
    is_text = not text.getvalue().startswith(b"ML\xefR")
    excerpt = Excerpt(file=place.file, line=line, column=place.column, lines=lines)
    return excerpt if lines and is_text else None


def pictures_of(result: Result, work: Sequence[TaskRecord], open: Opener) -> list[MismatchGrid]:
    verify = next((w.request for w in work if isinstance(w.request, VerifyRequest)), None)
    if result.outcome != "mismatch" or not verify:
        return []
    return list(islice(_pictures(result, verify, open), _MOST_PICTURES))


def _pictures(result: Result, verify: VerifyRequest, open: Opener) -> Iterator[MismatchGrid]:
    expected = [
        t
        for c in verify.execution.calls
        for t in c.expect or [IgnoredOutput()] * len(c.function.outputs)
    ]
    for output, tensor in zip(result.outputs, expected, strict=False):
        type = TensorType.parse(output.type)
        if (
            isinstance(tensor, IgnoredOutput)
            or type.shape != tensor.type.shape
            or not 0 < type.count <= _MOST_ELEMENTS
        ):
            continue
        with open(output.artifact) as file:
            want = tensor.load(open)
            got = type.view(file.read())
        precision = precision_of(tensor.type.dtype, verify.conversions)
        bounds = bounds_for(want, verify.tolerance, precision)
        if got.dtype == want.dtype:
            excess = excess_of(got.reshape(-1), want.reshape(-1), bounds)
        else:  # A cast to the expected type could hide a difference, or make one up.
            wide = np.complex128 if "c" in (got.dtype.kind, want.dtype.kind) else np.float64
            excess = excess_of(got.reshape(-1).astype(wide), want.reshape(-1).astype(wide), bounds)
        if count := int(np.count_nonzero(excess > 0)):
            yield _picture(output.name, got, want, bounds, excess, count)


def _picture(
    name: str, got: Array, want: Array, bounds: Bounds, excess: Array, count: int
) -> MismatchGrid:
    with np.errstate(all="ignore"):
        allowed = bounds.atol + bounds.rtol * np.abs(want.reshape(-1).astype(np.complex128))
        times = 1 + excess / np.where(allowed > 0, allowed, 1)
    levels = np.where(excess > 0, 3 - (times <= 10) - (times <= 1000), 0)
    columns = want.shape[-1] if want.ndim else 1
    if is_wrapped := columns == want.size and columns > _GRID[1]:
        columns = max(_GRID[1], -(-want.size // _GRID[0]))
    grid = np.pad(levels, (0, -want.size % columns)).reshape(-1, columns)
    covers = [-(-size // most) for size, most in zip(grid.shape, _GRID, strict=True)]
    for axis, step in enumerate(covers):
        grid = np.maximum.reduceat(grid, range(0, grid.shape[axis], step), axis)
    worst = []
    for at in np.argsort(-excess, kind="stable")[: min(count, _MOST_LISTED)]:
        index = [int(each) for each in np.unravel_index(at, want.shape)]
        distance = float(excess[at] + np.nan_to_num(allowed[at], posinf=0))
        has, wants = show_element(got.flat[at]), show_element(want.flat[at])
        worst.append(WrongElement(index=index, got=has, expected=wants, distance=f"{distance:.3g}"))
    return MismatchGrid(
        name=name,
        type=str(TensorType.of(got)),
        expected_type=str(TensorType.of(want)),
        rtol=bounds.rtol,
        atol=bounds.atol,
        wrong=count,
        elements=want.size,
        levels=grid.tolist(),
        covers=(covers[0], covers[1]),
        is_wrapped=is_wrapped,
        worst=worst,
    )

"""What the body of an MLIR function says of how to judge it."""

import re
from collections.abc import Mapping
from typing import Any

_NARROW_FLOAT = re.compile(r"(?<![a-wyz])b?f16\b")


def count_assertions(function: Any, functions: Mapping[str, Any]) -> int:
    """Its `check.expect_*`, with those of the functions that it calls."""
    from iree.compiler import ir

    count, reached = 0, [function]

    def visit(op: Any) -> Any:
        nonlocal count
        count += op.name.startswith("check.expect")
        if "callee" in op.attributes:
            callee = functions.get(getattr(op.attributes["callee"], "value", ""))
            if callee is not None and callee not in reached:
                reached.append(callee)
        return ir.WalkResult.ADVANCE

    for each in reached:
        each.walk(visit)
    return count


def narrow_floats(function: Any) -> list[str]:
    """For each result, the coarsest 16-bit float on a way from an input to it, or nothing.

    Weights that are only stored in such a type do not count.
    """
    block = function.regions[0].blocks[0]
    coarsest = dict.fromkeys(block.arguments, "")
    *body, returned = block.operations
    for op in body:
        if inherited := [coarsest[value] for value in op.operands if value in coarsest]:
            for result in op.results:
                names = [*inherited, *_NARROW_FLOAT.findall(str(result.type))]
                coarsest[result] = max(names, key=len)  # bf16, then f16.
    return [coarsest.get(value, "") for value in returned.operands]

"""Keep in f32 what PyTorch computes in f32 even in a model of half precision.

IREE would compute these operations in the type of their operands. In f16, the squares in GPT-2's
layer norms then overflow, and its logits are nonsense.
"""

from typing import Any

import torch

_aten = torch.ops.aten
_WIDE_INSIDE = {
    *(_aten.layer_norm, _aten.rms_norm, _aten.group_norm, _aten.batch_norm, _aten.instance_norm),
    *(_aten.softmax, _aten.log_softmax, _aten.gelu, _aten.silu),
    *(_aten.sum, _aten.mean, _aten.var, _aten.std, _aten.cumsum, _aten.linalg_vector_norm),
    *(_aten.avg_pool2d, _aten.adaptive_avg_pool2d),
}
_HALF = (torch.float16, torch.bfloat16)


def widen_inside(program: Any) -> Any:
    """Convert the operands of each such operation to f32, and its result back."""
    graph = program.graph
    for node in list(graph.nodes):
        is_listed = getattr(node.target, "overloadpacket", None) in _WIDE_INSIDE
        if not (is_listed and _is_half(node)) or "dtype" in node.kwargs:
            continue
        with graph.inserting_before(node):
            for operand in filter(_is_half, node.all_input_nodes):
                node.replace_input_with(operand, _converted(graph, operand, torch.float32))
        users, narrow = list(node.users), node.meta["val"].dtype
        node.meta["val"] = node.meta["val"].to(torch.float32)
        with graph.inserting_after(node):
            result = _converted(graph, node, narrow)
        for user in users:
            user.replace_input_with(node, result)
    program.graph_module.recompile()
    return program


def _is_half(node: Any) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in _HALF


def _converted(graph: Any, node: Any, dtype: Any) -> Any:
    converted = graph.call_function(_aten._to_copy.default, (node,), {"dtype": dtype})
    converted.meta = node.meta | {"val": node.meta["val"].to(dtype)}
    return converted

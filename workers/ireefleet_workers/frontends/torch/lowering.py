"""From an exported program to the function that it stands for, and through iree-turbine to MLIR."""

import re
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from ireefleet_jobs.devices.inventory import join_with_and
from ireefleet_jobs.tensors.signatures import AllowedSizes, Argument, Function
from ireefleet_jobs.tensors.types import TensorType, dtype_named
from ireefleet_workers.frontends import PARAMETER_SCOPE, Conversion, Converted
from ireefleet_workers.runner.wire import RefusedError

_NORMS = tuple(
    f"aten._native_batch_norm_legit{kind}" for kind in ("", "_functional", "_no_training")
)
_OPERATORS = ("aten.__and__.Tensor", "aten.__or__.Tensor")
"""`&` and `|`. IREE lowers them only by their other names, and its diagnostic blames an operand."""
_UNKNOWN_TO_IREE = re.compile(r'torch\.operator "torch\.(aten\.[\w.]+)"')
_FEWEST_ARCHIVED = 1024
"""Elements. A smaller weight stays in the module, where the compiler can fold it."""
_MOST_ROUNDS = 4


def function_of(program: Any) -> Function:
    """Describe a program's function, without the constants whose values the export has fixed."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    inputs, outputs = user_inputs(program), user_outputs(program)
    for each in (*inputs, *outputs):
        if not is_constant(each) and not isinstance(values.get(each.name), torch.Tensor):
            raise RefusedError(
                f"The program takes or returns {each.name}, which is neither a tensor nor a "
                "constant. Export a wrapper that has a tensor in its place."
            )

    # A function's one dictionary goes by its keys alone, and all else by torch's own names.
    names = [each.name for each in inputs]
    args, kwargs = pytree.tree_unflatten(names, program.call_spec.in_spec)
    keyed = len(args) == 1 and isinstance(args[0], dict) and not kwargs
    input_names = paths_in(args[0]) if keyed else names
    output_names = paths_in(pytree.tree_unflatten([""] * len(outputs), program.call_spec.out_spec))
    return Function(
        name="main",
        inputs=tuple(
            argument_of(values[each.name], label).replace(sizes=_sizes(values[each.name], program))
            for each, label in zip(inputs, input_names, strict=True)
            if not is_constant(each)
        ),
        outputs=tuple(
            argument_of(values[each.name], label)
            for each, label in zip(outputs, output_names, strict=True)
            if not is_constant(each)
        ),
    )


def user_inputs(program: Any) -> list[Any]:
    return [s.arg for s in program.graph_signature.input_specs if s.kind == InputKind.USER_INPUT]


def user_outputs(program: Any) -> list[Any]:
    return [s.arg for s in program.graph_signature.output_specs if s.kind == OutputKind.USER_OUTPUT]


def is_constant(argument: Any) -> bool:
    return isinstance(argument, ConstantArgument)


def paths_in(tree: Any) -> list[str]:
    def word(key: Any) -> str:
        return str(getattr(key, "key", getattr(key, "idx", getattr(key, "name", ""))))

    return [".".join(map(word, path)) for path, _ in pytree.tree_flatten_with_path(tree)[0]]


def argument_of(value: Any, name: str) -> Argument:
    shape = tuple(size if isinstance(size, int) else None for size in value.shape)
    dims = tuple("" if isinstance(size, int) else str(size) for size in value.shape)
    dtype = dtype_named(str(value.dtype).removeprefix("torch."))
    return Argument(name=name, type=TensorType(shape, dtype), dims=dims)


def _sizes(value: Any, program: Any) -> tuple[AllowedSizes, ...]:
    """Read the sizes that each `Dim` allows. A derived one is `a * root + b`."""

    def along(size: Any) -> AllowedSizes:
        roots = () if isinstance(size, int) else tuple(size.node.expr.free_symbols)
        if len(roots) != 1 or (bounds := program.range_constraints.get(roots[0])) is None:
            return AllowedSizes()

        def at(root: int) -> int:
            return int(size.node.expr.subs(roots[0], root))

        most = int(bounds.upper) if bounds.upper < sys.maxsize - 1 else None
        first = max(int(bounds.lower), AllowedSizes().first)
        return AllowedSizes(
            first=at(first), step=at(first + 1) - at(first), most=None if most is None else at(most)
        )

    return tuple(map(along, value.shape))


def lower(programs: Mapping[str, Any], conversion: Conversion, *, archive_from: int) -> Converted:
    """Write programs as the functions of one module, which share their weights.

    Weights of `archive_from` bytes or more in all go to a parameter archive.
    """
    if any(map(_trains_batch_norm, programs.values())):
        raise RefusedError(
            "The program has a BatchNorm in training mode, which IREE cannot compile. "
            "Call model.eval(), and export it again.",
            cause="a BatchNorm in training mode",
        )
    if lacking := [op for op in conversion.decompose if not _decompositions([op])]:
        raise RefusedError(
            f"PyTorch cannot write {lacking[0]} as simpler operations.",
            cause=f"no lowering for {lacking[0]}",
        )
    for program in programs.values():
        forget_derived_ranges(program)
    model = conversion.source.model
    write = partial(_write, programs, may_change_inputs=model.has_buffers or bool(model.generator))
    path, archive = (conversion.out / f"{conversion.source.stem}.{s}" for s in ("mlir", "irpa"))
    has_archive = _archive_weights(programs.values(), archive, archive_from)
    decomposed = set(conversion.decompose)
    for _ in range(_MOST_ROUNDS):
        # An operation that IREE does not even know needs no failed compile to show it.
        unknown = {op for op in write(decomposed, path) if _decompositions([op])}
        if unknown <= decomposed:
            break
        decomposed |= unknown
    steps = ["in-place operations made functional", "exported by iree-turbine"]
    warnings = []
    if decomposed:
        steps.insert(1, f"decomposed {', '.join(sorted(decomposed))}")
        warnings.append(
            f"IREE cannot lower {join_with_and(sorted(decomposed))} here, so PyTorch's "
            "decomposition into simpler operations was compiled instead."
        )
    if has_archive:
        steps.append("weights moved to a parameter archive")
    return Converted(path, steps, archive if has_archive else None, warnings)


def _write(
    programs: Mapping[str, Any], decomposed: Iterable[str], path: Path, *, may_change_inputs: bool
) -> set[str]:
    """Write the MLIR, and give its operations that IREE's dialect for PyTorch lacks."""
    from iree.turbine import aot

    # Decomposing is what removes in-place operations, as in a residual block. With torch's
    # whole table it also yields operations that IREE cannot compile, so take just these.
    table = _decompositions([*_NORMS, *_OPERATORS, *decomposed])
    functions = aot.FxPrograms()
    for name, original in programs.items():
        functions.programs[name] = program = original.run_decompositions(table)
        changed = list(program.graph_signature.user_inputs_to_mutate.values())
        if changed and not may_change_inputs:
            raise RefusedError(
                f"The program changes its input {changed[0]} in place, which cannot be checked. "
                "Clone that input first, and export it again. If later calls are to see the "
                "change, pass one of the case's `buffers`.",
                cause="an input is changed in place",
            )
        _drop_constants(program)
    # Turbine, not IREE's own FX importer, which freezes a buffer that the program changes.
    aot.export(functions.programs.get("main") or functions).save_mlir(path)
    unknown: set[str] = set()
    with path.open(encoding="utf-8") as file:
        while (line := file.readline(1 << 16)) and not line.startswith("{-#"):  # Weights follow.
            unknown.update(_UNKNOWN_TO_IREE.findall(line))
    return unknown


def _decompositions(names: Iterable[str]) -> dict[Any, Any]:
    """Find the decompositions of operations as MLIR names them, such as `aten.add.Tensor`."""
    table: dict[Any, Any] = {}
    for name in names:
        _, base, *overload = name.split(".")
        op = getattr(getattr(torch.ops.aten, base, None), "".join(overload) or "default", None)
        if op is None:
            continue
        if found := torch._decomp.get_decompositions([op]):
            table |= found
        elif op in (defaults := torch.export.default_decompositions()):
            table[op] = defaults[op]
    return table


def _drop_constants(program: Any) -> None:
    """Drop constant arguments, which no node uses, and constant results, which prove nothing."""
    if not any(map(is_constant, (*user_inputs(program), *user_outputs(program)))):
        return
    signature, graph = program.graph_signature, program.graph
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if is_constant(spec.arg):
            graph.erase_node(node)
    (output,) = graph.find_nodes(op="output")
    results = zip(output.args[0], signature.output_specs, strict=True)
    output.args = (tuple(value for value, spec in results if not is_constant(spec.arg)),)
    for specs in (signature.input_specs, signature.output_specs):
        specs[:] = [spec for spec in specs if not is_constant(spec.arg)]
    call = program.module_call_graph[0].signature
    call.in_spec = pytree.tree_structure(((0,) * len(user_inputs(program)), {}))
    call.out_spec = pytree.tree_structure((0,) * len(user_outputs(program)))
    program.graph_module.recompile()


def _archive_weights(programs: Iterable[Any], archive: Path, archive_from: int) -> bool:
    from iree.turbine import aot

    chosen: dict[int, tuple[str, Any]] = {}
    for program in programs:
        stored = dict(program.state_dict) | dict(program.constants)
        for spec in program.graph_signature.input_specs:
            tensor = stored.get(spec.target)
            if not isinstance(tensor, torch.Tensor):
                continue
            is_large = spec.kind == InputKind.PARAMETER and tensor.numel() >= _FEWEST_ARCHIVED
            # Turbine cannot write a large bf16 constant, and IREE cannot convert a small one.
            if is_large or (tensor.dtype == torch.bfloat16 and tensor.dim()):
                chosen[id(tensor)] = spec.target, tensor
    tensors = [tensor for _, tensor in chosen.values()]
    must = any(t.dtype == torch.bfloat16 and t.numel() > _FEWEST_ARCHIVED for t in tensors)
    if not must and sum(each.nbytes for each in tensors) < archive_from:
        return False
    builder = aot.ParameterArchiveBuilder()
    for name, weight in chosen.values():
        aot.ExternalTensorTrait(external_scope=PARAMETER_SCOPE, external_name=name).set(weight)
        builder.add_tensor(name, weight)
    builder.save(archive)
    return True


def forget_derived_ranges(program: Any) -> None:
    """Loading files `2 * n` among the symbols, on which torch then trips. `n` implies its range."""
    mode = torch._guards.detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    ranges = mode.shape_env.var_to_range if mode and mode.shape_env else {}
    for size in [size for size in ranges if not size.is_Symbol]:
        del ranges[size]


def _trains_batch_norm(program: Any) -> bool:
    """Say whether a batch norm is in training. One with no running statistics does not count."""
    graphs = (m.graph for m in program.graph_module.modules() if hasattr(m, "graph"))
    for node in (node for graph in graphs for node in graph.nodes):
        if node.op == "call_function" and "batch_norm" in str(node.target) and len(node.args) > 5:
            running_mean, training = node.args[3], node.args[5]
            if running_mean is not None and training is True:
                return True
    return False

"""What an ONNX model should give: by onnxruntime, or by ONNX's own evaluator where that cannot."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from ireefleet_jobs.tensors.signatures import Function
from ireefleet_jobs.tensors.types import Array, dtype_of
from ireefleet_workers.frontends import (
    HIDDEN_NAN,
    CannotLoadError,
    Inside,
    Reference,
    thread_count,
)

REARRANGING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
"""These keep the elements in their order."""
_WITH_A_DOMAIN = ("Log", "Sqrt", "Pow", "Div", "Acos", "Asin", "Acosh", "Atanh")
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_EQUAL_FLOATS_FROM = 11


class OnnxReference(Reference):
    """onnxruntime."""

    can_look_inside = True

    def __init__(self, path: Path, model: Any) -> None:
        """`model` is what the file holds, without its external data."""
        self._path = path
        self._model = model
        self._session = self._open(path)

    def prepare(self, function: Function, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        feed = _feed(function, inputs)
        return lambda: self._session.run(None, feed)

    def random_ops(self, function: Function) -> list[str]:
        return [node.op_type for node in self._model.graph.node if node.op_type.startswith(_RANDOM)]

    def look_inside(
        self, function: Function, inputs: Sequence[Array], replaces_nans: bool
    ) -> Inside | None:
        selections = _selections(self._model.graph)
        has_floats = any(not dtype_of(each.dtype).is_exact for each in inputs)
        replaces_nans = replaces_nans and has_floats and _can_replace_nans(self._model)
        if not selections and not replaces_nans:
            return None
        model = copy.deepcopy(self._model)
        count = len(model.graph.output)
        flags = _replace_nans(model) if replaces_nans else []
        inner = dict.fromkeys([*flags, *(name for name, _ in selections.values())])
        listed = {each.name for each in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in inner if n not in listed)
        path = self._path.with_suffix(".inside.onnx")
        onnx.save(model, path)
        try:
            results = self._open(path).run(None, _feed(function, inputs))
        except Exception:  # Its own kernels may lack `Equal` or `Where` for an element type.
            return None
        values = dict(zip((each.name for each in model.graph.output), results, strict=True))
        return Inside(
            outputs=results[:count],
            open_choice="" if all(values[name].all() for name in flags) else HIDDEN_NAN,
            selections={
                index: (values[name], axis)
                for index, (name, axis) in selections.items()
                if not dtype_of(values[name].dtype).is_exact and values[name].size
            },
        )

    def _open(self, path: Path) -> Any:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count()
        # Spinning threads would take cores from the work that follows on this node.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.engine = f"onnxruntime {onnxruntime.__version__} on CPU"
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


class OnnxEvaluator(OnnxReference):
    """ONNX's own reference evaluator, which is slow, and knows every opset and element type."""

    warnings = (
        "It was checked against ONNX's own reference evaluator, since onnxruntime cannot run it.",
    )

    def __init__(self, path: Path, model: Any, reason: str) -> None:
        try:
            super().__init__(path, model)
        except Exception as error:
            raise CannotLoadError(f"onnxruntime: {reason}\nONNX's own evaluator: {error}") from None
        print(f"onnxruntime: {reason}")

    def _open(self, path: Path) -> Any:
        from onnx.reference import ReferenceEvaluator

        self.engine = f"the reference evaluator of onnx {onnx.__version__}"
        return ReferenceEvaluator(onnx.load(path, format="protobuf"))


def _feed(function: Function, inputs: Sequence[Array]) -> dict[str, Array]:
    return {argument.name: array for argument, array in zip(function.inputs, inputs, strict=True)}


def _selections(graph: Any) -> dict[int, tuple[str, int]]:
    """For each output that holds indices into computed scores: their name, and the axis."""
    makers = {name: node for node in graph.node for name in node.output}
    selections = {}
    for index, output in enumerate(graph.output):
        name = output.name
        while name in makers and makers[name].op_type in (*REARRANGING, "Cast"):
            name = makers[name].input[0]
        node = makers.get(name)
        if node is None or node.op_type not in ("ArgMax", "ArgMin", "TopK"):
            continue
        if name == node.output[-1] and node.input[0] in makers:
            axis = next((each.i for each in node.attribute if each.name == "axis"), None)
            usual = -1 if node.op_type == "TopK" else 0
            selections[index] = (node.input[0], usual if axis is None else axis)
    return selections


def _can_replace_nans(model: Any) -> bool:
    opsets = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    may_make_one = any(node.op_type in _WITH_A_DOMAIN for node in model.graph.node)
    return may_make_one and next(opsets, 0) >= _EQUAL_FLOATS_FROM


def _replace_nans(model: Any) -> list[str]:
    """Make each node that may give a NaN give its input there. Gives the names of its flags."""
    nodes, flags = [], []
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type in _WITH_A_DOMAIN:
            name = node.output[0]
            node.output[0] = raw = f"{name}/raw"
            flags.append(f"{name}/is_number")
            nodes.append(helper.make_node("Equal", [raw, raw], [flags[-1]]))
            nodes.append(helper.make_node("Where", [flags[-1], raw, node.input[0]], [name]))
    model.graph.CopyFrom(
        helper.make_graph(
            nodes,
            model.graph.name,
            model.graph.input,
            model.graph.output,
            model.graph.initializer,
            sparse_initializer=model.graph.sparse_initializer,
        )
    )
    return flags

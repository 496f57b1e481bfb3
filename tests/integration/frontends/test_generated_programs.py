"""Generated graphs are valid, and their right outputs are beyond doubt."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import psutil
import pytest
from onnx.reference import ReferenceEvaluator

from ireefleet_jobs.protocol.fuzzing import Steering
from ireefleet_workers.frontends.fuzzing.examples import collect_examples, read_examples
from ireefleet_workers.frontends.fuzzing.growing import grow_graph
from ireefleet_workers.frontends.fuzzing.oracle import Known, right_results

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def grow():
    operators = read_examples(collect_examples())

    def grown(seed, **steering):
        steering = Steering(**{"ops": tuple(operators), "most_nodes": 10} | steering)
        return grow_graph(operators, steering, np.random.default_rng(seed))

    return grown


def test_a_whole_graph_is_valid_and_gives_the_outputs_that_come_with_it(grow):
    graphs = list(filter(None, map(grow, range(60))))
    for graph in graphs:
        onnx.checker.check_model(graph.model, full_check=True)
        session = onnxruntime.InferenceSession(graph.model.SerializeToString())
        feed = {v.name: x for v, x in zip(graph.model.graph.input, graph.inputs, strict=True)}
        for got, want in zip(session.run(None, feed), graph.outputs, strict=True):
            allowed = graph.rtol * np.abs(want).max() if want.dtype.kind == "f" else 0
            np.testing.assert_allclose(got.astype(float), want.astype(float), atol=allowed)
    traits = {trait for graph in graphs for node in graph.nodes for trait in node.traits}
    assert {"dynamic", "rank=1", "rank=5", "X:f16", "other shapes"} < traits
    assert len({node.op for graph in graphs for node in graph.nodes}) > 100


def test_a_seed_settles_a_graph(grow):
    first, again, other = (grow(seed).model.SerializeToString() for seed in (1, 1, 2))
    assert first == again != other


def test_a_trait_that_is_steered_around_is_left_out(grow):
    def modes(**steering):
        graphs = filter(None, (grow(seed, ops=("Pad",), **steering) for seed in range(15)))
        return {t for graph in graphs for node in graph.nodes for t in node.traits if "mode" in t}

    assert modes() - modes(odds={"Pad": {"mode=edge": 0}}) == {"mode=edge"}


def test_a_computed_size_of_one_is_never_broadcast(grow):
    found = 0
    for graph in filter(None, (grow(seed, ops=("Range", "Add")) for seed in range(80))):
        made = graph.model.graph
        feed = {v.name: x for v, x in zip(made.input, graph.inputs, strict=True)}
        values = ReferenceEvaluator(graph.model).run(None, feed, intermediate=True)
        for value in (*made.value_info, *made.output):
            dims = value.type.tensor_type.shape.dim
            if values[value.name].shape == (1,) and not dims[0].HasField("dim_value"):
                found += 1
                assert not [n for n in made.node if value.name in n.input and len({*n.input}) > 1]
    assert found


@pytest.mark.parametrize(
    "op",
    [
        *(f"{kind}Normalization" for kind in ("Group", "Instance", "Layer", "MeanVariance", "RMS")),
        *(f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "SumSquare")),
        "BatchNormalization",
        "NonMaxSuppression",
    ],
)
def test_an_operator_that_is_checked_further_can_still_be_made(grow, op):
    graphs = filter(None, (grow(seed, ops=(op,), most_nodes=3) for seed in range(8)))
    assert any(graph.model.opset_import[0].version > 17 for graph in graphs)


def attributes_of(graphs):
    nodes = (node for graph in filter(None, graphs) for node in graph.model.graph.node)
    return [{a.name: onnx.helper.get_attribute_value(a) for a in n.attribute} for n in nodes]


def test_no_node_has_both_kinds_of_padding(grow):
    nodes = attributes_of(grow(seed, ops=("AveragePool", "MaxPool")) for seed in range(40))
    automatic = [each for each in nodes if each.get("auto_pad", b"NOTSET") != b"NOTSET"]
    assert automatic
    assert not [each for each in automatic if "pads" in each]


def test_a_table_of_n_grams_has_an_index_for_each(grow):
    nodes = attributes_of(grow(seed, ops=("TfIdfVectorizer",)) for seed in range(40))
    assert nodes
    for each in nodes:
        lengths = np.diff([*each["ngram_counts"], len(each["pool_int64s"])])
        assert sum(lengths / [1, 2]) == len(each["ngram_indexes"])


def is_beyond_doubt(nodes, x, seed):
    """Put a chain through the oracle, node by node. Each is its result's type, and a call on x."""
    random = np.random.default_rng(seed)
    known = Known.given(x, random)
    for result, call in nodes:
        given = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype))
        model = onnx.parser.parse_model(
            f"""<ir_version: 8, opset_import: ["" : 18]>
            g ({given.lower()}{list(x.shape)} x) => ({result}[] y) {{ {call} }}"""
        )
        if not (results := right_results(model, {"x": known}, random)):
            return False
        x = (known := results[0]).exact
    return True


LAST_MINIMUM = ("int64", "y = ArgMin<select_last_index = 1>(x)")


@pytest.mark.parametrize(
    ("nodes", "dtype", "sound", "doubtful"),
    [
        ([("int8", "y = Mul(x, x)")], "i1", [2, 11], [2, 12]),
        ([("uint8", "y = Cast<to = 2>(x)")], "f4", [1.5, 7.5], [-1.5, 7.5]),
        ([("float", "y = Floor(x)")], "f4", [0.3, 2.6], [0.3, 2.000001]),
        ([("float", "y = Log(x)")], "f4", [0.5, 7], [-0.5, 7]),
        ([("float", "y = Relu(x)")], "f4", [-1, 2], [-1, -2]),
        ([("int32", "y = Div(x, x)")], "i4", None, [0, 1]),
        ([("float", "y = Cosh(x)"), LAST_MINIMUM], "f4", [2, 1], [-1, 1]),
        ([("float", "y = Relu(x)"), LAST_MINIMUM], "f4", [2, 0, 1], [2, -1, 0]),
        ([("float", "y = Sin(x)"), ("int64", "y = NonZero(x)")], "f4", [0.25, 2], [1, 0, 3]),
        ([("float", "y = MeanVarianceNormalization<axes = [0]>(x)")], "f4", [1, 4], [9, 10]),
        ([("float", "y = LayerNormalization(x, x)")], "f4", [1, 4], [9, 10]),
        ([("float16", "y = ReduceL2(x)")], "f2", [30, 40], [300, 400]),
        ([("float", "y = ReduceLogSumExp(x)")], "f4", [1, 4], [1, 900]),
        ([("float16", "y = LRN<size = 3>(x)")], "f2", [[[[10, 40]]]], [[[[100, 288]]]]),
    ],
    ids=[
        *("overflow", "out of range", "rounding", "no number", "constant", "by zero"),
        *("a computed tie", "a tie of zeros", "a computed zero"),
        *("a variance that cancels", "that of a layer", "squares past f16", "powers past f64"),
        "squares of neighbours",
    ],
)
def test_a_node_whose_result_is_open_to_doubt_is_refused(nodes, dtype, sound, doubtful):
    for seed in range(20):
        assert sound is None or is_beyond_doubt(nodes, np.array(sound, dtype), seed)
        assert not is_beyond_doubt(nodes, np.array(doubtful, dtype), seed)


@pytest.mark.parametrize(
    ("call", "given", "sound", "doubtful"),
    [
        ("Pow(x, i)", "float[2] i", np.float32([2, 1]), np.float32([1.5, 1])),
        ("ScatterElements(x, i, x)", "int64[2] i", np.int64([1, 0]), np.int64([1, -1])),
        ("ScatterND(x, i, x)", "int64[2, 1] i", np.int64([[1], [0]]), np.int64([[1], [1]])),
    ],
    ids=["a fraction", "one element twice", "one row twice"],
)
def test_what_onnx_leaves_open_is_refused_although_both_references_agree(
    call, given, sound, doubtful
):
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 18]>
        g (int64[2] x, {given}) => (int64[2] y) {{ y = {call} }}"""
    )
    random = np.random.default_rng(0)

    def results(second):
        inputs = {"x": np.int64([5, 9]), "i": second}
        return right_results(model, {n: Known.given(a, random) for n, a in inputs.items()}, random)

    assert results(sound)
    assert results(doubtful) is None


def test_a_node_whose_output_would_be_huge_is_refused_without_making_it():
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 18]>
        g (float[2] x, int64[2] shape) => (float[?, ?] y) { y = Expand(x, shape) }"""
    )
    random = np.random.default_rng(0)

    def results(rows):
        inputs = {"x": np.float32([1, 2]), "shape": np.int64([rows, 2])}
        return right_results(model, {n: Known.given(a, random) for n, a in inputs.items()}, random)

    assert results(3)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets this process's peak.
    before = psutil.Process().memory_info().rss
    assert results(1 << 26) is None
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    assert (int(peak[1]) << 10) - before < 100 << 20


@pytest.mark.parametrize(
    ("width", "score", "is_sound"), [(1, 0.5, True), (-1, 0.5, False), (1, 1, False)]
)
def test_boxes_need_a_size_and_scores_that_differ(width, score, is_sound):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 18]>
        g (float[1, 2, 4] b, float[1, 1, 2] s, int64[1] n, float[1] t) => (int64[?, 3] y) {
            y = NonMaxSuppression<center_point_box = 1>(b, s, n, t, t)
        }"""
    )
    inputs = {
        "b": np.float32([[[0, 0, 1, 1], [4, 4, width, 1]]]),
        "s": np.float32([[[1, score]]]),
        "n": np.int64([2]),
        "t": np.float32([0.25]),
    }
    random = np.random.default_rng(0)
    known = {name: Known.given(array, random) for name, array in inputs.items()}
    assert bool(right_results(model, known, random)) == is_sound

import textwrap

import pytest
from support import EXAMPLES, job_of, only

MODULE = """
import os
import tensorflow as tf
from helper import OFFSET

class Random(tf.Module):
    def __init__(self):
        assert "A_SECRET_TOKEN" not in os.environ
        self.weights = tf.Variable(tf.random.normal([4]))

    @tf.function(input_signature=[tf.TensorSpec([4])])
    def scale(self, x):
        return x * self.weights + OFFSET

    @tf.function(input_signature=[tf.TensorSpec([4])])
    def flat(self, x):
        return tf.zeros_like(x) + OFFSET
"""


def test_the_quickstart_passes_and_a_second_run_imports_and_compiles_nothing(run):
    report = run(EXAMPLES / "quickstart.toml")
    on_cpu = [result for result in report.results if result.target == "cpu"]
    assert [result.outcome for result in on_cpu] == ["passed"] * 7
    assert [r.outcome for r in report.results if r.target != "cpu"] == ["compiled"] * 6
    assert len({r.artifact for r in on_cpu if r.program == "dynamic_shapes"}) == 1
    assert all("noisy" in warning for result in report.results for warning in result.warnings)
    for timing in (result.timing for result in on_cpu[-2:]):
        assert timing.reference.startswith("TensorFlow")
        assert timing.speedup > 0

    steps = run(EXAMPLES / "quickstart.toml").steps
    assert [steps[step].ran for step in ("import", "reference", "compile", "verify")] == [
        0,
        0,
        0,
        7,
    ]


@pytest.mark.long
def test_the_vulkan_example_passes(run, vulkan):
    assert [result.outcome for result in run(EXAMPLES / "vulkan.toml").results] == ["passed"] * 7


def test_a_module_with_random_weights_agrees_with_itself_and_follows_its_helper(run, tmp_path):
    (tmp_path / "net.py").write_text(MODULE)
    for offset in (1, 2):
        (tmp_path / "helper.py").write_text(f"OFFSET = {offset}")
        flat, scale = run(job_of(f"{tmp_path}/net.py:Random", keep_outputs=True)).results
        assert (flat.outcome, scale.outcome, scale.warnings) == ("ran", "passed", [])
        assert flat.arrays[0].tolist() == [offset] * 4
        assert "a constant" in flat.message


def test_a_mistake_in_the_users_python_is_named_with_its_line(run, tmp_path):
    (tmp_path / "net.py").write_text(
        textwrap.dedent("""\
        def build():
            return 1 / 0
    """)
    )
    result = only(run(job_of(f"{tmp_path}/net.py:build")))
    assert (result.outcome, result.step) == ("error", "import")
    assert result.message.startswith("net.py:2: ZeroDivisionError")
    assert "Did you mean 'build'?" in only(run(job_of(f"{tmp_path}/net.py:biuld"))).message


def test_what_one_source_does_to_tensorflow_changes_no_other_answer(run, tmp_path):
    (tmp_path / "net.py").write_text(
        textwrap.dedent("""\
        import tensorflow as tf

        class Sound(tf.Module):
            @tf.function(input_signature=[tf.TensorSpec([2])])
            def main(self, x):
                return tf.negative(x)

        class Meddling(Sound):
            def __init__(self):
                tf.negative = tf.identity
    """)
    )
    for name, expected in (("Meddling", "2xf32=1 2"), ("Sound", "2xf32=-1 -2")):
        case = {"inputs": "2xf32=1 2", "expect": expected}
        assert only(run(job_of(f"{tmp_path}/net.py:{name}", case))).outcome == "passed"

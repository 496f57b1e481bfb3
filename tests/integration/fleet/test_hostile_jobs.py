"""A job file with hostile text and extreme numbers is refused or finishes, and harms no other."""

import json
import math
import os
from collections import Counter

import pytest
import tomlkit
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import adds, job_of, only

from ireefleet import Fleet, RequestError
from ireefleet.reports.formats import FORMATS

pytestmark = pytest.mark.slow


EXAMPLES = int(os.environ.get("HOSTILE_EXAMPLES", 80))
NASTY = (
    *("\0", "a\0b", "\ud800", "\x1b[2J", "\r\n", "\u202e", "\uffff", "\U0001f4a5", "", " "),
    *("'; DROP TABLE jobs; --", "%s %(x)s :x ? $1 {0}", "\\", '"', "=1+1", "<script>", "$(exit)"),
    *(
        "..",
        "/",
        "../../x",
        "*",
        "-",
        "--",
        "a|b",
        "ä" * 200,
        "x" * 100_000,
        "ж".join("0123456789"),
    ),
)
EXTREME = (
    *(0, -1, 2**31, -(2**31) - 1, 2**63 - 1, 2**63, 2**64, 10**30, 10**400),
    *(1e-320, 1e-9, -0.0, 1e18, 1e308, math.inf, -math.inf, math.nan, True),
)
TEXT = st.sampled_from(NASTY) | st.text(max_size=12)
NUMBER = st.sampled_from(EXTREME)


def spelled(pattern, values=NUMBER):
    return values.map(lambda value: pattern.format(value))


AMOUNT = NUMBER | spelled("{}s") | spelled("{}GiB")
LABELS = st.dictionaries(TEXT, TEXT | NUMBER, min_size=1, max_size=1)
TENSOR = st.one_of(
    *(spelled(pattern) for pattern in ("{}xf32=1", "2xf32={}", "0x{}xf32=", "2xi8={}", "{}")),
    *(spelled(pattern, TEXT) for pattern in ("2xf32={}", "@{}", "2x{}=1")),
    st.fixed_dictionaries(
        {"random": st.just("2xf32")}, optional=dict.fromkeys(["low", "high", "seed"], NUMBER)
    ),
)
VALUES = {
    "name": TEXT,
    "priority": NUMBER,
    **{f"limits.{key}": AMOUNT for key in ("compile_timeout", "run_timeout", "memory")},
    **{f"target.{key}": TEXT for key in ("name", "arch", "toolchain", "against", "run_flags")},
    "target.on": LABELS,
    "target.compile_on": LABELS,
    "target.flags": spelled("--iree-opt-level={}", TEXT | NUMBER).map(lambda flag: [flag]),
    "target.sweep": spelled("--iree-opt-level={}", TEXT).map(lambda flag: ["", flag]),
    **{f"program.{key}": TEXT for key in ("name", "problem", "tags", "input_type", "files")},
    "program.source": spelled(adds(1.0).replace("{", "{{").replace("}", "}}") + " // {}", TEXT),
    "program.priority": NUMBER,
    "program.parameters": st.dictionaries(TEXT, TEXT, min_size=1, max_size=1),
    "program.xfail": st.dictionaries(TEXT, st.just("compile"), min_size=1, max_size=1),
    **{f"case.{key}": TEXT for key in ("name", "function", "problem")},
    "case.rtol": NUMBER,
    "case.atol": NUMBER,
    "case.inputs": TENSOR.map(lambda tensor: [tensor])
    | st.dictionaries(TEXT, st.just("2xf32=1"), max_size=1),
    "case.expect": TENSOR.map(lambda tensor: [tensor]),
    **{f"benchmark.{key}": NUMBER for key in ("samples", "threads", "threshold")},
}
CHANGE = st.sampled_from(list(VALUES)).flatmap(lambda key: st.tuples(st.just(key), VALUES[key]))
RIGHT = {"inputs": "2xf32=1", "expect": "2xf32=2"}


def job_with(changes):
    """One that passes, but for the changes."""
    case, target, limits, benchmark = dict(RIGHT), {"device": "vmvx"}, {}, {"time": "1ms"}
    program = {"source": adds(1.0), "case": [case]}
    job = {"limits": limits, "target": [target], "program": [program]}
    tables = {"": job, "limits": limits, "target": target, "program": program, "case": case}
    for place, value in changes:
        table, _, key = place.rpartition(".")
        if table == "benchmark":
            tables[table] = case[table] = benchmark
        tables[table][key] = value
    return job


@pytest.fixture
def own_fleet(tmp_path, database_url):
    with Fleet(home=tmp_path / "home", db=database_url) as fleet:
        yield fleet


def test_each_is_refused_or_finishes_and_the_next_job_passes(own_fleet, tmp_path):
    ends = Counter()

    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
    @given(st.lists(CHANGE, min_size=1, max_size=2), st.booleans())
    def submit(changes, as_toml):
        path = tmp_path / ("job.toml" if as_toml else "job.json")
        text = (tomlkit.dumps if as_toml else json.dumps)(job_with(changes))
        path.write_text(text, errors="surrogatepass")
        try:
            job = own_fleet.submit(path)
        except RequestError:
            ends["refused"] += 1
        else:
            report = job.wait(timeout=120)
            assert report.results
            assert not [each.message for each in report.results if each.owner == "ireefleet"]
            assert all(format.write(report, list) for format in FORMATS.values())
            ends["finished"] += 1
        sound = own_fleet.submit(job_of(adds(1.0), RIGHT, target={"device": "vmvx"}))
        assert only(sound.wait(timeout=120)).outcome == "passed"

    submit()
    assert min(ends["refused"], ends["finished"]) >= EXAMPLES // 10, ends

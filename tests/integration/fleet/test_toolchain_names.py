"""What cannot be a toolchain is refused before any work."""

import pytest
from support import adds, job_of

from ireefleet import RequestError, SpecError


@pytest.mark.parametrize(
    ("name", "message"),
    [("3.8.0", "too old"), ("my-brunch", "is not registered"), (3.1, "in quotes")],
)
def test_a_toolchain_that_cannot_be_is_refused(run, name, message):
    with pytest.raises(SpecError, match=message):
        run(job_of(adds(1.0), target={"toolchain": name}))


def test_what_is_no_toolchain_cannot_be_registered(fleet, tmp_path):
    (wheel := tmp_path / "iree_base_compiler-1-py3-none-any.whl").write_text("text")
    with pytest.raises(RequestError, match="not a whole wheel"):
        fleet.add_toolchain("branch", wheel)
    with pytest.raises(RequestError, match="no version"):
        fleet.add_toolchain("3.11.0", wheel)
    assert fleet.toolchains() == []

"""The fixture `fleet` for pytest. Every run of pytest loads this, so it imports nothing early."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ireefleet.client.fleet import Fleet


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ireefleet")
    group.addoption(
        "--fleet-target",
        action="append",
        default=[],
        metavar="DEVICE[:ARCH]",
        help="Where the fixture `fleet` verifies. Repeatable. Default: cpu",
    )
    group.addoption(
        "--fleet-server",
        metavar="URL",
        help="The server for the fixture `fleet`. Default: IREEFLEET_SERVER, or else this machine",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    targets = metafunc.config.getoption("fleet_target")
    if len(targets) > 1 and "fleet_target" in metafunc.fixturenames:
        metafunc.parametrize("fleet_target", targets)


@pytest.fixture
def fleet_target(pytestconfig: pytest.Config) -> str:
    """The target on which this test's `fleet` verifies and compiles."""
    return str(next(iter(pytestconfig.getoption("fleet_target")), "cpu"))


@pytest.fixture(scope="session")
def fleet_session(pytestconfig: pytest.Config) -> Iterator["Fleet"]:
    """The one `ireefleet.Fleet` of this run, for fixtures that outlive a test."""
    from ireefleet.client.fleet import Fleet

    with Fleet(pytestconfig.getoption("fleet_server")) as fleet:
        fleet._default_target = next(iter(pytestconfig.getoption("fleet_target")), "cpu")
        yield fleet


@pytest.fixture
def fleet(fleet_session: "Fleet", fleet_target: str, request: pytest.FixtureRequest) -> "Fleet":
    """An `ireefleet.Fleet`, whose `verify` uses --fleet-target and names its job after the test."""
    from ireefleet_jobs.base.text import as_name

    own = fleet_session._over(fleet_session._connection)
    own._default_target = fleet_target
    own._job_name = as_name(request.node.nodeid)
    return own

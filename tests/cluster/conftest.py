import shutil
from contextlib import closing

import pytest
from lab import Lab
from support import require


@pytest.fixture(scope="module")
def lab():
    require(shutil.which("ip"), "apt-get install iproute2")
    try:
        made = Lab()
    except PermissionError:
        require(False, "root, or `make test-cluster`")
    with closing(made):
        yield made

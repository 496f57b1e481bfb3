import shutil
from contextlib import closing

import pytest
from lab import Lab
from support import require


def new_lab():
    require(shutil.which("ip"), "apt-get install iproute2")
    try:
        made = Lab()
    except PermissionError:
        require(False, "root, or `make test-cluster`")
    with closing(made):
        yield made


lab = pytest.fixture(new_lab, scope="module", name="lab")
own_lab = pytest.fixture(new_lab, name="own_lab")

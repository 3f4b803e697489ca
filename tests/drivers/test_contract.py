"""The contract, on the drivers that run on this machine."""

import sys

import pytest

from forkback import Repo
from forkback.repo.repo import core_of
from tests.drivers.contract import Contract, ProcessContract
from tests.drivers.writes import Writes


@pytest.fixture(params=["linux", "portable"])
def repo(request, workspace):
    if request.param == "linux" and sys.platform != "linux":
        pytest.skip("The linux driver needs Linux.")
    with Repo.open(workspace, driver=request.param) as opened:
        yield opened
        core_of(opened).driver.shut_down()


class TestLocal(Contract, ProcessContract):
    pass


class TestWrites(Writes):
    pass

"""The contract, on the drivers that run on this machine."""

import sys
from contextlib import closing

import pytest

from forkback import Repo
from forkback.repo.repo import core_of
from forkback.sandbox.protocol import Job
from tests.drivers.contract import Contract, ProcessContract, read_until
from tests.drivers.writes import Writes


@pytest.fixture(params=["linux", "portable"])
def repo(request, workspace):
    if request.param == "linux" and sys.platform != "linux":
        pytest.skip("The linux driver needs Linux.")
    with Repo.open(workspace, driver=request.param) as opened:
        yield opened
        core_of(opened).driver.shut_down()


class TestLocal(Contract, ProcessContract):
    def test_a_read_after_the_exit_gives_it_again(self, repo, main):
        sandbox = core_of(repo).driver.sandbox("main")
        with closing(sandbox.spawn(main.head.snapshot, Job("exit 3", streamed=True))) as process:
            ended = read_until(process, None)
            assert process.read(0) == ended


class TestWrites(Writes):
    pass

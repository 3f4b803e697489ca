"""A real `forkback serve` on the loopback, which the tests share."""

import pytest

from tests.conftest import PROJECT
from tests.support.serving import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for name, text in PROJECT.items():
        (folder / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "project" / name).write_text(text)
    with Server(folder, "tests.support.hosted:agent", "--max-runs=8") as started:
        yield started


@pytest.fixture
def ann(server):
    with server.user("ann") as user:
        yield user


@pytest.fixture
def bob(server):
    with server.user("bob") as user:
        yield user

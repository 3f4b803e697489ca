"""Other machines: each is a directory, with a store of its own."""

import os
from contextlib import ExitStack

import pytest

from forkback import Repo
from tests.support.programs import needs
from tests.support.services import BUCKET, s3_server


@pytest.fixture(autouse=True)
def _no_real_services(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("AWS_", "TEMPORAL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture(scope="session")
def _s3(tmp_path_factory):
    with s3_server(needs("weed"), tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture
def bucket(_s3, _no_real_services, monkeypatch) -> str:
    for name, value in _s3.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{os.urandom(4).hex()}"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "remote"


@pytest.fixture(params=["folder", "bucket"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def elsewhere(tmp_path, forkback_home):
    """Opens the repo of an empty directory."""
    with ExitStack() as stack:

        def open_repo(name: str) -> Repo:
            (tmp_path / name).mkdir()
            return stack.enter_context(Repo.open(tmp_path / name))

        yield open_repo


@pytest.fixture
def other(elsewhere) -> Repo:
    return elsewhere("other")

"""Each vendor's real SDK, pointed at a fake on the loopback. None can reach another address."""

import os
import socket
import subprocess
import sys

import pytest

from forkback import Repo
from tests.drivers.remote.cloud import AS_ROOT, Cloud
from tests.drivers.remote.rest import KEY, RestServer


@pytest.fixture(scope="session")
def servers():
    if sys.platform != "linux" or subprocess.run([*AS_ROOT, "true"]).returncode:
        pytest.skip("The fake vendors' machines need user namespaces.")
    from tests.drivers.remote.grpc import ModalServer

    return RestServer(), ModalServer()


@pytest.fixture
def loopback_only(monkeypatch):
    def guard(function, host_of):
        def guarded(*args, **options):
            assert host_of(*args) in ("127.0.0.1", b"127.0.0.1"), f"An SDK tried to reach {args}."
            return function(*args, **options)

        return guarded

    connect = guard(
        socket.socket.connect, lambda _, to: to[0] if type(to) is tuple else "127.0.0.1"
    )
    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(socket, "getaddrinfo", guard(socket.getaddrinfo, lambda host, *_: host))
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("MODAL_", "DAYTONA_", "RUNLOOP_")):
            monkeypatch.delenv(name)


@pytest.fixture
def cloud(servers, loopback_only, forkback_home, tmp_path_factory, monkeypatch):
    rest, modal = servers
    variables = {
        "RUNLOOP_BASE_URL": rest.url,
        "DAYTONA_V2_API_URL": f"{rest.url}/daytona",
        "DAYTONA_SANDBOX_EVENTS": "0",
        "MODAL_SERVER_URL": modal.url,
        "MODAL_CONFIG_PATH": f"{forkback_home}/modal.toml",
    }
    keys = ("RUNLOOP_API_KEY", "DAYTONA_API_KEY", "MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET")
    for name, value in (variables | dict.fromkeys(keys, KEY)).items():
        monkeypatch.setenv(name, value)
    rest.cloud = modal.cloud = Cloud(tmp_path_factory.mktemp("cloud"))
    yield rest.cloud
    leaked = list(rest.cloud.machines)
    rest.cloud.close()
    assert not leaked


@pytest.fixture
def vendor():
    """For what the adapters have no part in. Other tests parametrize it."""
    return "runloop"


@pytest.fixture
def repo(vendor, cloud, workspace):
    with Repo.open(workspace, driver=vendor) as opened:
        yield opened

"""Debian's own registry on the loopback, with a login, and a Debian image in it."""

import json
import os
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from forkback import Repo
from tests.support.images import debian_image
from tests.support.programs import needs
from tests.support.waiting import wait_until

PASSWORD_HASH = "$2b$04$forkbackforkbackforkbeunFlTbLdWEGDmToygZK1ktJD1nC5RPK"
"""bcrypt's hash of "secret"."""


class Registry(NamedTuple):
    host: str
    process: subprocess.Popen

    def push(self, source: str, name: str, *options: str) -> str:
        login = ("--dest-tls-verify=false", "--dest-creds=tester:secret")
        target = f"{self.host}/{name}"
        subprocess.run(
            ["skopeo", "copy", "-q", *login, *options, source, f"docker://{target}"], check=True
        )
        return target

    def log_in(self) -> None:
        login = ("--tls-verify=false", "-u", "tester", "-p", "secret")
        subprocess.run(["skopeo", "login", *login, self.host], check=True)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch) -> Path:
    """The container tools keep their logins and caches here, even for root."""
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(home))
    for name in ("REGISTRY_AUTH_FILE", "DOCKER_CONFIG", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    if os.geteuid() == 0:
        monkeypatch.setenv("_CONTAINERS_ROOTLESS_UID", "1")
    return home


@pytest.fixture
def registry(tmp_path):
    needs("skopeo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    host = "{}:{}".format(*address)
    (tmp_path / "passwords").write_text(f"tester:{PASSWORD_HASH}\n")
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(tmp_path / "registry")}},
        "http": {"addr": host},
        "auth": {"htpasswd": {"realm": "test", "path": str(tmp_path / "passwords")}},
    }
    (tmp_path / "registry.yml").write_text(json.dumps(settings))

    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    serve, quiet = ["docker-registry", "serve", tmp_path / "registry.yml"], subprocess.DEVNULL
    with subprocess.Popen(serve, stdout=quiet, stderr=quiet) as process:
        try:
            wait_until(is_listening)
            yield Registry(host, process)
        finally:
            process.kill()


@pytest.fixture(scope="session")
def debian(tmp_path_factory) -> str:
    return debian_image(tmp_path_factory.mktemp("debian"), WorkingDir="/app")


@pytest.fixture
def workspace(tmp_path) -> Path:
    (tmp_path / "empty").mkdir()
    return tmp_path / "empty"


@pytest.fixture
def repo(workspace, forkback_home):
    with Repo.open(workspace, driver="linux") as opened:
        yield opened

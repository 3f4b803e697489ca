"""The real frameworks, on an image of Debian. Only their models are scripted."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from forkback import Repo
from forkback.sandbox.daemon.client import shut_down
from forkback.snapshot.files import remove
from tests.support.files import remove_home
from tests.support.images import debian_image, entry, folder, layer
from tests.support.programs import needs

QUIET = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "DO_NOT_TRACK": "1"}


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    """The tests share a FORKBACK_HOME, so that Debian is unpacked once."""
    yield (home := tmp_path_factory.mktemp("forkback"))
    remove_home(home)


@pytest.fixture(autouse=True)
def forkback_home(shared_home, monkeypatch, tmp_path_factory):
    settings = tmp_path_factory.mktemp("settings")
    places = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "MSWEA_GLOBAL_CONFIG_DIR")
    variables = QUIET | dict.fromkeys(places, settings) | {"FORKBACK_HOME": shared_home}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    yield shared_home
    for store in shared_home.glob("stores/*"):
        shut_down(str(store))
        remove_home(store)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Debian's references by the image's USER. BusyBox adds the `ps` that Inspect's checks use."""
    busybox = next(Path(needs("tiny")).glob("**/bin/busybox")).read_bytes()
    extras = layer(
        entry("usr/local/bin/ps", busybox, mode=0o755),
        folder("app", uid=65534, gid=65534),
        entry("app/greeting", "Helo\n", uid=65534, gid=65534),
    )
    layout = tmp_path_factory.mktemp("layout")
    yield {
        user: debian_image(layout, extras, tag=user, User=user, WorkingDir="/app")
        for user in ("root", "nobody")
    }
    remove(str(layout))


@pytest.fixture
def trials(forkback_home):
    """The repo in which the adapters keep an image's trials."""
    (path := forkback_home / "trials").mkdir(exist_ok=True)
    with Repo.open(path) as repo:
        yield repo


@pytest.fixture
def command(tmp_path):
    """Run a framework's own command, and check that it succeeds."""

    def run(name, *arguments, cwd=tmp_path, env=None):
        done = subprocess.run(
            [Path(sys.executable).with_name(name), *map(str, arguments)],
            cwd=cwd,
            env=os.environ | {"HOME": str(tmp_path)} | (env or {}),
            input="",
            text=True,
            capture_output=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from forkback import ForkbackError, Repo
from forkback.repo.repo import core_of
from forkback.sandbox import choice

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="The linux driver needs Linux.")


@on_linux
def test_linux_is_chosen_and_tried_only_once(cli, workspace, monkeypatch):
    first = json.loads(cli("doctor", "--json").stdout)[0]
    assert (first["name"], first["detail"][:6]) == ("driver", "linux,")
    monkeypatch.setattr(choice, "_working_devices", set())
    monkeypatch.setattr(choice, "_try_linux", lambda _: pytest.fail("It was tried again."))
    with Repo.open(workspace, driver="portable") as repo:
        assert repo.doctor()[0].detail == "portable, as asked for. The default here is linux."
        assert not list(Path(core_of(repo).store.path).glob("trial*"))


@on_linux
def test_with_no_namespaces_it_is_portable_and_says_why(workspace):
    """The limit that this lowers is that of the test's own user namespace."""
    script = (
        "echo 0 > /proc/sys/user/max_user_namespaces && "
        "forkback exec -- cat README.md && forkback doctor; forkback stop"
    )
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    command = ["unshare", "--user", "--map-root-user", "sh", "-c", script]
    done = subprocess.run(command, cwd=workspace, env=env, capture_output=True, text=True)
    assert "Says hello" in done.stdout, done.stderr
    assert "driver: portable, as the linux driver cannot run" in done.stdout
    assert "max_user_namespaces" in done.stdout


def test_an_unknown_driver_is_refused(workspace):
    with pytest.raises(ForkbackError, match="Use linux, portable, modal"):
        Repo.open(workspace, driver="docker")

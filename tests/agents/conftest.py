"""The real Claude Code, Codex and opencode, with made-up keys and a scripted model."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack

import pytest

from tests.agents.model import Model
from tests.agents.programs import AGENTS, environment, write
from tests.support.terminal import Terminal


@pytest.fixture
def model():
    with Model() as server:
        yield server
        server.shutdown()


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture(params=AGENTS)
def agent(request, model, home, workspace, monkeypatch):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("real agents run only offline: use `make test-agents`")
    chosen = AGENTS[request.param]
    variables = environment(chosen, home, workspace, model.url)
    for name in [name for name in os.environ if not name.startswith("PYTEST_")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    write(workspace / "docs/guide.md", "The only copy.\n")
    # opencode writes in `.git` only if the repository has a commit.
    commit = "-c user.name=User -c user.email=user@localhost commit -qm First"
    for arguments in ("init -q", "add README.md", commit):
        subprocess.run(["git", *arguments.split()], cwd=workspace, check=True)
    return chosen


@pytest.fixture(params=["linux", "portable"])
def driver(request, agent, monkeypatch):
    monkeypatch.setenv("FORKBACK_DRIVER", request.param)
    return request.param


@pytest.fixture
def new_terminal(workspace, agent):
    def make():
        folder = stack.enter_context(
            tempfile.TemporaryDirectory()
        )  # A socket's path must be short.
        made = Terminal(folder, workspace, patience=90)
        stack.callback(made.tmux, "kill-server")
        stack.callback(lambda: print(made.text))
        return made

    with ExitStack() as stack:
        yield make


@pytest.fixture
def terminal(new_terminal):
    return new_terminal()

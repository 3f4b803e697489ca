"""Fixtures for the whole suite. No test sees the user's stores or provider keys."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from forkback import Branch, Repo
from forkback.sandbox.daemon.client import shut_down
from tests.support.files import remove_home
from tests.support.prefix import stable_prefix  # noqa: F401
from tests.support.services import reserved_port

PROVIDER_VARIABLES = (
    "_API_KEY",
    "_AUTH_TOKEN",
    "_BASE_URL",
    "OLLAMA_HOST",
    "_TOKEN_BEDROCK",
    "_CONTEXT_WINDOW",
)
PROJECT = {
    ".gitignore": "__pycache__/\n*.log\n",
    "README.md": "# Greeter\n\nSays hello.\n",
    "src/app.py": 'def greet(name):\n    return f"Hello, {name}!"\n',
}


def pytest_configure():
    # A shell starts a background job deaf to Ctrl-C, and the tests of Ctrl-C would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Each test has a home of its own, so a standby would seldom be ready before the test ends.
    os.environ["FORKBACK_STANDBY"] = "0"


@pytest.fixture(autouse=True)
def forkback_home(tmp_path_factory, monkeypatch) -> Iterator[Path]:
    """A FORKBACK_HOME outside `tmp_path`, whose sandboxes all end with the test."""
    home = tmp_path_factory.mktemp("forkback")
    monkeypatch.setenv("FORKBACK_HOME", str(home))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    for name in [name for name in os.environ if name.endswith(PROVIDER_VARIABLES)]:
        monkeypatch.delenv(name)
    yield home
    for store in home.glob("stores/*"):
        shut_down(str(store))
    remove_home(home)


@pytest.fixture
def workspace(tmp_path) -> Path:
    """A folder that holds `PROJECT`. It is not a Git repository."""
    root = tmp_path / "project"
    for name, text in PROJECT.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def repo(workspace, forkback_home) -> Iterator[Repo]:
    with Repo.open(workspace) as opened:
        yield opened


@pytest.fixture
def main(repo) -> Branch:
    return repo.branch("main")


@pytest.fixture
def port() -> Iterator[int]:
    """A port of the host that no other test is given, even while nothing listens there."""
    with reserved_port() as reserved:
        yield reserved


@pytest.fixture
def cli(workspace):
    """Run the installed `forkback` command in the workspace, and check its exit status.

    `status=None` accepts any. `env` adds variables. Other options go to `subprocess.run`.
    """

    def run(*args, status=0, env=None, **options) -> subprocess.CompletedProcess:
        defaults = {"cwd": workspace, "input": "", "text": True, "timeout": 60}
        done = subprocess.run(
            [Path(sys.executable).with_name("forkback"), *args],
            env=os.environ | (env or {}),
            capture_output=True,
            **defaults | options,
        )
        report = f"forkback {args} exited with {done.returncode}:\n{done.stdout}\n{done.stderr}"
        assert status in (None, done.returncode), report
        return done

    return run

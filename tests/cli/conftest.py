import json
import tempfile

import pytest

from tests.support.terminal import Terminal


@pytest.fixture
def script(tmp_path):
    """Gives the -m of a scripted model with these turns."""

    def write(*turns):
        (tmp_path / "script.json").write_text(json.dumps(turns))
        return f"script:{tmp_path}/script.json"

    return write


@pytest.fixture
def config(forkback_home):
    """The user's config folder."""
    folder = forkback_home / "config/forkback"
    folder.mkdir(parents=True)
    return folder


@pytest.fixture
def terminal(workspace, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("NO_COLOR", raising=False)
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        made = Terminal(folder, workspace)
        yield made
        made.tmux("kill-server")

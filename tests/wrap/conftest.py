import os
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import terminal  # noqa: F401


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, terminal):  # noqa: F811
    """A new home, in which `claude` is the stand-in. No real agent's variables are left."""
    for name in [name for name in os.environ if name.startswith(("CLAUDE", "ANTHROPIC"))]:
        monkeypatch.delenv(name)
    program = tmp_path / "home/bin/claude"
    program.parent.mkdir()
    source = Path(__file__).with_name("stand_in.py").read_text()
    program.write_text(f"#!{os.path.realpath(sys.executable)} -IS\n{source}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    return tmp_path / "home"

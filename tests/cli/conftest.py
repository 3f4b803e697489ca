import json

import pytest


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

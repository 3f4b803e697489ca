"""A home folder as a developer has one, which holds their programs, projects and stores."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from forkback.sandbox.daemon.client import shut_down
from forkback.snapshot.files import remove
from tests.programs.catalog import PROGRAMS_IN_HOME, SAMPLES
from tests.support.programs import needs


@pytest.fixture(scope="session")
def home():
    needs("criu")
    # Not under pytest's own folder, which other users, such as PostgreSQL's, cannot enter.
    folder = tempfile.mkdtemp(prefix="home.", dir="/var/tmp")
    subprocess.run(["cp", "-a", f"{needs('home')}/.", folder], check=True)
    yield Path(folder)
    remove(folder)


@pytest.fixture(autouse=True)
def forkback_home(home, monkeypatch):
    stores = Path(tempfile.mkdtemp(prefix=".forkback.", dir=home))
    path = [*(str(home / folder) for folder in PROGRAMS_IN_HOME), os.environ["PATH"], "/usr/sbin"]
    monkeypatch.setenv("PATH", ":".join(path))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("FORKBACK_HOME", str(stores))
    yield stores
    for store in stores.glob("stores/*"):
        shut_down(str(store))
    remove(str(stores))


@pytest.fixture
def workspace(home):
    folder = Path(tempfile.mkdtemp(prefix="project.", dir=home))
    folder.chmod(0o755)
    yield folder
    remove(str(folder))


@pytest.fixture
def add_sample(workspace):
    """Copy a folder of samples/ into the workspace. The Vite app gets its packages too."""

    def add(name: str) -> None:
        shutil.copytree(SAMPLES / name, workspace, dirs_exist_ok=True)
        if name == "app":
            subprocess.run(["cp", "-a", needs("app"), workspace], check=True)

    return add

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

import pytest

from forkback import (
    CompositeBackend,
    FilesystemBackend,
    LocalShellBackend,
    StateBackend,
    StoreBackend,
)
from forkback.backends.branch import BranchBackend
from forkback.backends.protocol import Files, Scope
from forkback.repo.repo import writer_of
from tests.support.programs import needs


@pytest.fixture(scope="session")
def postgres_url() -> Iterator[str]:
    """A real server on the loopback, with the password `p@ss/word`."""
    programs = Path(needs("postgres"))
    home = Path(tempfile.mkdtemp(prefix="forkback-postgres-", dir="/tmp"))
    (home / "password").write_text("p@ss/word")
    as_owner = []
    if os.geteuid() == 0:
        # PostgreSQL refuses root. Its programs may lie in root's home, so it may still read there.
        nobody = pwd.getpwnam("nobody")
        os.chown(home, nobody.pw_uid, nobody.pw_gid)
        as_owner = ["setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}"]
        as_owner += ["--clear-groups"]
        if not all(folder.stat().st_mode & 0o1 for folder in (programs, *programs.parents)):
            as_owner += [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def run(program: str, *arguments: str) -> None:
        command = [*as_owner, programs / program, "-D", home / "data", *arguments]
        subprocess.run(command, cwd=home, check=True, env=os.environ | {"LC_ALL": "C"})

    try:
        run("initdb", "-Utester", "-Ascram-sha-256", "--pwfile=password", "-EUTF8", "--no-sync")
        run("pg_ctl", "start", "-l", "log", "-o", f"-F -h 127.0.0.1 -p {port} -k {home}")
        yield f"postgresql://tester:p%40ss%2Fword@127.0.0.1:{port}/postgres"
        run("pg_ctl", "stop", "-m", "immediate")
    finally:
        shutil.rmtree(home)


@pytest.fixture
def root(tmp_path) -> Path:
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def bound(request, root) -> Iterator:
    """Gives the files of a kind of backend, in an empty directory."""

    def in_sandbox() -> Files:
        main = request.getfixturevalue("main")
        main.exec("mkdir empty")
        writer = stack.enter_context(writer_of(main))
        return BranchBackend().bind(Scope(writer, f"{main.repo.workspace}/empty"))

    def routed() -> Files:
        files = CompositeBackend(StateBackend(), {"/deep/route/": StoreBackend()}).bind(Scope())
        files.cwd = "/deep/route"
        return files

    def postgres() -> Files:
        url = request.getfixturevalue("postgres_url")
        return StoreBackend(url, namespace=uuid4().hex).bind(Scope())

    kinds = {
        "state": lambda: StateBackend().bind(Scope()),
        "filesystem": lambda: FilesystemBackend(root).bind(Scope()),
        "local-shell": lambda: LocalShellBackend(root).bind(Scope()),
        "sqlite": lambda: StoreBackend().bind(Scope()),
        "postgres": postgres,
        "composite": routed,
        "sandbox": in_sandbox,
    }
    with ExitStack() as stack:
        yield lambda kind: kinds[kind]()

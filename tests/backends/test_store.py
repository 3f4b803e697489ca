"""StoreBackend, on SQLite and on a real PostgreSQL."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from uuid import uuid4

import pytest

from forkback import StoreBackend
from forkback.backends import operations as tools
from forkback.backends.database import Database
from forkback.backends.protocol import FileError, Scope
from forkback.errors import UsageError


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return tmp_path / "new" / "files.db"


def test_each_user_has_files_of_their_own_that_last(store):
    def files_of(*user):
        backend = StoreBackend(store, namespace=lambda call: ("users", *call.context.user))
        return backend.bind(Scope(context=SimpleNamespace(user=user)))

    users = [("a/b",), ("a", "b"), ("a",), ("%",), ("'; DROP TABLE forkback_files; --",), (7,)]
    for user in users:
        assert files_of(*user).walk("/") == []
        tools.write_file(files_of(*user), "notes.md", repr(user))
    for user in users:
        assert tools.read_text(files_of(*user), "notes.md") == repr(user)


def test_concurrent_edits_lose_nothing(store):
    namespace = uuid4().hex
    tools.write_file(StoreBackend(store, namespace=namespace).bind(Scope()), "list", "END")

    def add(item):
        backend = StoreBackend(store, namespace=namespace)
        for _ in range(100):
            with suppress(FileError):
                return tools.edit_file(backend.bind(Scope()), "list", "END", f"{item} END")
        raise AssertionError("the edit never landed")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, "abcdefgh"))
    text = tools.read_text(StoreBackend(store, namespace=namespace).bind(Scope()), "list")
    assert sorted(text.split()) == ["END", *"abcdefgh"]


@pytest.mark.parametrize(
    "namespace", [lambda call: call.context.user_id, lambda call: ("users", None), (), ""]
)
def test_a_namespace_that_names_nobody_is_refused(namespace):
    with pytest.raises(UsageError, match="namespace"):
        StoreBackend(namespace=namespace).bind(Scope())


def test_the_default_store_is_private(forkback_home):
    tools.write_file(StoreBackend().bind(Scope()), "a", "x")
    assert stat.S_IMODE((forkback_home / "stores/memory/files.sqlite").stat().st_mode) == 0o600


def test_a_file_that_is_no_database_is_named_and_kept(tmp_path):
    (tmp_path / "notes").write_text("my notes " * 100)
    with pytest.raises(FileError, match="notes failed: file is not a database"):
        tools.write_file(StoreBackend(tmp_path / "notes").bind(Scope()), "a", "x")
    assert (tmp_path / "notes").read_text() == "my notes " * 100


@pytest.mark.parametrize(
    "url",
    [
        "mysql://me:hunter2@127.0.0.1/db",
        "postgresql://me:hunter2/x@127.0.0.1/db",
        "postgresql://me@127.0.0.1/db?password=hunter2",
        "postgresql://me:hunter2@127.0.0.1/db?sslmode=maybe",
    ],
)
def test_a_bad_url_is_refused_without_showing_it(url):
    with pytest.raises(UsageError, match="postgresql://USER") as caught:
        StoreBackend(url)
    assert "hunter2" not in str(caught.value)


def test_the_password_stays_out_of_the_trace_and_another_process_can_undo(postgres_url):
    scope = Scope()
    files = StoreBackend(postgres_url, namespace=uuid4().hex).bind(scope)
    tools.write_file(files, "a", "x")
    assert "word" not in repr(scope.undo)
    program = f"from forkback.backends.store import restore; restore(**{scope.undo.arguments})"
    environment = os.environ | {"PGPASSWORD": "p@ss/word"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert files.walk("/") == []


def test_a_wrong_password_or_a_lack_of_tls_is_a_tool_error(postgres_url):
    problems = {
        "password authentication failed": postgres_url.replace("word", "wrong"),
        "refuses SSL": postgres_url + "?sslmode=require",
    }
    for message, url in problems.items():
        with pytest.raises(FileError, match=message) as caught:
            tools.ls(StoreBackend(url).bind(Scope()))
        assert "%40" not in str(caught.value)


def test_a_dropped_connection_is_opened_again(postgres_url):
    files = StoreBackend(postgres_url, namespace=uuid4().hex).bind(Scope())
    tools.write_file(files, "a", "kept")
    others = "FROM pg_stat_activity WHERE datname = 'postgres' AND pid != pg_backend_pid()"
    ended, _ = Database(postgres_url).run(f"SELECT pg_terminate_backend(pid, 5000) {others}")
    assert ended
    assert tools.read_text(files, "a") == "kept"

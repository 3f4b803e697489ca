"""Writes to a disk or a store can be taken back, but never over someone else's."""

import json
import stat
import time
from pkgutil import resolve_name
from uuid import uuid4

import pytest

from forkback import ConflictError, FilesystemBackend, StoreBackend
from forkback.backends import operations as tools
from forkback.backends.protocol import Backend, FileError, Scope


@pytest.fixture(params=["filesystem", "sqlite", "postgres"])
def backend(request, root) -> Backend:
    if request.param == "filesystem":
        return FilesystemBackend(root)
    url = request.getfixturevalue("postgres_url") if request.param == "postgres" else None
    return StoreBackend(url, namespace=uuid4().hex)


def call(backend: Backend, tool, *arguments) -> Scope:
    scope = Scope()
    tool(backend.bind(scope), *arguments)
    return scope


def take_back(scope: Scope) -> None:
    assert scope.effect == "compensable"
    resolve_name(scope.undo.function)(**json.loads(json.dumps(scope.undo.arguments)))


def contents(backend: Backend) -> dict[str, bytes]:
    files = backend.bind(Scope())
    return {path: files.read(path) for path in files.walk("/")}


def test_each_write_is_undone_in_turn(backend):
    steps = [
        (tools.write_file, "new/dir/a", "one"),
        (tools.edit_file, "new/dir/a", "one", "two"),
        (tools.write_file, "new/dir/a", ""),
        (tools.delete, "new/dir/a"),
    ]
    done = [(contents(backend), call(backend, *step)) for step in steps]
    for before, scope in reversed(done):
        take_back(scope)
        assert contents(backend) == before
    assert backend.bind(Scope()).entries("/") == []


def test_one_call_may_write_many_files(backend):
    def write_many(files):
        for name, text in [("a", "1"), ("b", "2"), ("a", "3"), ("c", "4")]:
            tools.write_file(files, name, text)

    scope = call(backend, write_many)
    call(backend, tools.write_file, "b", "theirs")
    with pytest.raises(ConflictError, match=r"left as it is: \S*/b$"):
        take_back(scope)
    assert contents(backend) == {"/b": b"theirs"}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ((tools.write_file, "new", "ours"), (tools.write_file, "new", "theirs")),
        ((tools.write_file, "a", "ours"), (tools.write_file, "a", "theirs")),
        ((tools.write_file, "a", "same"), (tools.write_file, "a", "same")),
        ((tools.write_file, "a", "ours"), (tools.delete, "a")),
        ((tools.delete, "a"), (tools.write_file, "a", "theirs")),
    ],
)
def test_a_later_write_by_someone_else_stays(backend, ours, theirs):
    call(backend, tools.write_file, "a", "first")
    scope = call(backend, *ours)
    time.sleep(0.02)  # A file's time moves in ticks.
    call(backend, *theirs)
    left = contents(backend)
    with pytest.raises(ConflictError, match="has changed since"):
        take_back(scope)
    assert contents(backend) == left


def test_an_edit_does_not_overwrite_a_write_that_came_after_its_read(backend):
    call(backend, tools.write_file, "a", "first")
    files = backend.bind(Scope())
    write = files.write

    def write_too_late(path, data):
        call(backend, tools.write_file, "a", "theirs")
        write(path, data)

    files.write = write_too_late
    with pytest.raises(FileError, match="Someone else changed it"):
        tools.edit_file(files, "a", "first", "ours")
    assert contents(backend) == {"/a": b"theirs"}


def test_modes_and_links_survive_an_edit_and_come_back_after_a_deletion(root):
    backend, script = FilesystemBackend(root), root / "run.sh"
    script.write_text("one")
    script.chmod(0o750)
    (root / "link").symlink_to("run.sh")
    call(backend, tools.edit_file, "link", "one", "two")
    deletions = [call(backend, tools.delete, name) for name in ("link", "run.sh")]
    assert not list(root.iterdir())
    for scope in reversed(deletions):
        take_back(scope)
    assert (script.read_text(), stat.S_IMODE(script.stat().st_mode)) == ("two", 0o750)
    assert (root / "link").readlink().name == "run.sh"

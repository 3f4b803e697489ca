import pytest

from forkback import (
    CompositeBackend,
    FilesystemBackend,
    LocalShellBackend,
    StateBackend,
    StoreBackend,
)
from forkback.backends import operations as tools
from forkback.backends.protocol import FileError, Scope
from forkback.errors import UsageError

PATHS = ["/a.md", "/memories-old/a.md", "/memories/a.md", "/memories/team/x/a.md", "/scratch/a.md"]


@pytest.fixture
def scope():
    return Scope(files={"/memories/shadowed.md": b"note"})


@pytest.fixture
def files(root, scope):
    routes = {
        "/memories/": StoreBackend(),
        "/memories/team/x": FilesystemBackend(root),
        "/scratch/": StateBackend(),
    }
    files = CompositeBackend(routes=routes).bind(scope)
    for path in PATHS:
        tools.write_file(files, path, f"note in {path}")
    return files


def test_the_longest_prefix_takes_each_path(files, root, scope):
    assert (root / "a.md").read_text() == "note in /memories/team/x/a.md"
    assert StoreBackend().bind(Scope()).walk("/") == ["/a.md"]
    assert list(scope.changes) == ["/a.md", "/memories-old/a.md", "/scratch/a.md"]
    assert scope.effect == "compensable"


def test_ls_glob_and_grep_reach_across_routes(files):
    assert tools.ls(files) == "/a.md (13 bytes)\n/memories/\n/memories-old/\n/scratch/"
    assert tools.ls(files, "/memories") == "/memories/a.md (22 bytes)\n/memories/team/"
    assert tools.ls(files, "/memories/team") == "/memories/team/x/"
    assert tools.glob(files, "**/*.md").split() == PATHS
    assert sorted(tools.grep(files, "note").split()) == PATHS
    assert tools.grep(files, "note", glob="team/**") == "/memories/team/x/a.md"
    assert tools.glob(files, "**", "/memories/team") == "/memories/team/x/a.md"


def test_a_route_is_a_directory_even_while_empty():
    files = CompositeBackend(routes={"/a/b/": StateBackend()}).bind(Scope())
    assert tools.ls(files, "/a/b") == "The directory is empty."
    for path in ("/a", "/a/b"):
        with pytest.raises(FileError, match="Is a directory"):
            tools.write_file(files, path, "x")


def test_the_shell_and_relative_paths_are_the_defaults(root):
    files = CompositeBackend(LocalShellBackend(root), {"/memories/": StoreBackend()}).bind(Scope())
    tools.write_file(files, "memories/a", "on disk")
    assert files.run_shell("cat memories/a", 30).text == "on disk"


@pytest.mark.parametrize(
    "routes", [{"memories/": StateBackend()}, {"/": StateBackend()}, {"/m/": StateBackend}]
)
def test_a_bad_route_is_refused(routes):
    with pytest.raises(UsageError, match=next(iter(routes))):
        CompositeBackend(routes=routes)


def test_a_composite_within_a_route_keeps_its_files_apart():
    inner = CompositeBackend(StateBackend(), {"/b/": StateBackend()})
    files = CompositeBackend(StateBackend(), {"/a/": inner}).bind(Scope())
    paths = ["/a/b/x", "/a/x", "/b/x", "/x"]
    for path in paths:
        tools.write_file(files, path, path)
    assert [tools.read_text(files, path) for path in paths] == paths

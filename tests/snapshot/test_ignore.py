"""Every verdict is compared with that of real Git."""

import os
import random

import pytest

from forkback import FilesystemBackend
from forkback.backends.ignored import Ignored
from forkback.backends.protocol import Scope
from forkback.snapshot import patterns
from forkback.snapshot.ignore import Ignores, is_git
from forkback.snapshot.scan import scan_workspace
from forkback.snapshot.store import Store
from forkback.store.location import store_path
from tests.support.files import commit_all, git, write

NAMES = ["a", "ab", "b.log", "A1", "#c", "!d", "e ", "[f]", "g-", "é", "*"]
FILES = [f"{folder}{name}" for folder in ("", "x/", "x/y/", "x/y/x/", "z/b/") for name in NAMES]
PATTERNS = [
    *("a", "/a", "a/", "x", "x/", "/x/y", "y/", "x/*", "x/**", "x/**/", "**/x", "**/y/a", "x/**/a"),
    *(
        "*",
        "*/",
        "/*",
        "**",
        "*/a",
        "*.log",
        "a*",
        "a**",
        "*x**/a",
        "*b*",
        "?",
        "??",
        "*a*b",
        "z/*/ab",
    ),
    *(
        "[a-c]",
        "[!a]",
        "[^a]b",
        "[[:upper:]][[:digit:]]",
        "g[a-]",
        "[]a]",
        "[z-a]",
        "[[:no:]]",
        "[a",
    ),
    *("#c", r"\#c", r"\!d", "e ", "e\\ ", "a  ", " a", r"\[f]", r"\*", "é", "a\\", "/", "x//a"),
]


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config/gitconfig"))


def ignored_by_us(root, *, as_a_search=True):
    store = Store(store_path(str(root)))
    tree, _ = scan_workspace(store, str(root))
    ignores = Ignores(store, str(root))
    files = (path for path, _, new in store.trees.changes(None, tree) if not new.is_dir)
    found = {path for path in files if not is_git(path) and ignores.ignored(tree, path)}
    store.close()
    if as_a_search:
        assert found == skipped_by_a_search(root)
    return found


def skipped_by_a_search(root):
    files = FilesystemBackend(root).bind(Scope())
    below = files.walk("/")
    return {os.fsencode(file[1:]) for file in filter(Ignored(files, "/", below), below)}


def ignored_by_git(root):
    listing = git(root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard")
    return set(listing.split(b"\0")[:-1])


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "project", dict.fromkeys(FILES, ""))
    git(tmp_path / "project", "init", "-q")
    return tmp_path / "project"


def test_each_pattern_matches_what_it_does_in_git(project):
    for pattern in PATTERNS:
        write(project, {".gitignore": pattern})
        assert ignored_by_us(project) == ignored_by_git(project), pattern


def test_nested_files_negations_and_outer_lists_combine_as_in_git(project):
    dice = random.Random(0)
    places = [".gitignore", "x/.gitignore", "x/y/.gitignore", ".git/info/exclude"]
    for _ in range(30):
        lists = {
            place: "\n".join(dice.choice(["", "!"]) + each for each in dice.sample(PATTERNS, 4))
            for place in [*places, "../config/git/ignore"]
        }
        write(project, lists)
        assert ignored_by_us(project) == ignored_by_git(project), lists
    assert ignored_by_us(project / "x") == ignored_by_git(project / "x")


def test_a_file_saved_with_a_byte_order_mark_and_crlf(project):
    write(project, {".gitignore": b"\xef\xbb\xbf*.log\r\nz/\r\n"})
    assert b"b.log" in ignored_by_us(project) == ignored_by_git(project)


def test_a_tracked_file_is_never_ignored(project):
    write(project, {".gitignore": "x/\n*.log\n"})
    git(project, "add", "-f", "x/y/a", "b.log")
    assert b"x/y/ab" in ignored_by_us(project) == ignored_by_git(project)


def test_the_configured_excludes_file_counts(project, tmp_path):
    write(tmp_path, {"mine": "ab\n", "config/gitconfig": f"[core]\nexcludesFile={tmp_path}/mine\n"})
    assert b"ab" in ignored_by_us(project) == ignored_by_git(project)


def test_case_is_ignored_where_git_is_set_to(project):
    write(project, {".gitignore": "*.LOG\na1\n"})
    git(project, "config", "core.ignoreCase", "true")
    assert b"b.log" in ignored_by_us(project) == ignored_by_git(project)


def test_a_nested_repository_has_rules_of_its_own(project):
    write(project, {".gitignore": "ab\n"})
    commit_all(project / "z")
    write(project, {"z/ab": "", "z/.git/info/exclude": "local", "z/local": ""})
    found = ignored_by_us(project, as_a_search=False)
    assert {path for path in found if path.startswith(b"z/")} == {b"z/local"}
    write(project, {"z/.gitignore": ""})  # A search notices a nested repository only by this.
    assert ignored_by_us(project) == found


def test_without_git_the_ignore_files_still_count(project, monkeypatch):
    write(project, {".gitignore": "*.log\n", ".git/info/exclude": "ab\n"})
    expected = ignored_by_git(project)
    monkeypatch.setenv("PATH", os.devnull)
    assert ignored_by_us(project) == expected


def test_a_pattern_with_many_stars_ends():
    assert patterns.verdict(patterns.parse(b"*a" * 40 + b"b"), b"a" * 250, False) is None

"""A search in repositories that real Git made. The patterns are tried in tests/snapshot."""

import pytest

from forkback import FilesystemBackend
from forkback.backends import operations as tools
from forkback.backends.protocol import Scope
from tests.support.files import commit_all, git, write


def found(folder):
    files = FilesystemBackend(folder, virtual_mode=False).bind(Scope())
    return tools.grep(files, "needle").replace(f"{folder}/", "").splitlines()


@pytest.mark.parametrize(("version", "hashes"), [("2", "sha1"), ("3", "sha256"), ("4", "sha1")])
def test_a_tracked_file_is_searched_though_a_pattern_matches_it(root, version, hashes):
    tracked = ["dist/" + "long/" * 40 + "a.js", "dist/z.js", "é.log"]
    write(root, {".gitignore": "dist\n*.log", **dict.fromkeys([*tracked, "dist/b.js"], "needle")})
    git(root, "init", "-q", f"--object-format={hashes}")
    git(root, "add", "-f", *tracked)
    if version != "2":
        git(root, "add", "--intent-to-add", ".gitignore")
    git(root, "update-index", "--index-version", version)
    assert found(root) == tracked
    (root / ".git/index").write_bytes((root / ".git/index").read_bytes()[:30])
    assert "include_ignored" in found(root)[0]


def test_a_worktree_and_a_folder_of_a_repository_have_its_rules(root, tmp_path):
    write(root, {".gitignore": "*.log", "app/a.js": "needle"})
    commit_all(root)
    write(root, {".git/info/exclude": "*.tmp"})
    git(root, "worktree", "add", "-q", str(tmp_path / "other"))
    for folder in (root / "app", tmp_path / "other/app"):
        write(folder, {"a.log": "needle", "a.tmp": "needle"})
        assert found(folder) == ["a.js"]


def test_rules_from_outside_the_project_do_not_hide_it(root):
    write(root, {".gitignore": "*", "project/.gitignore": "*.log"})
    write(root / "project", {"a.js": "needle", "a.log": "needle"})
    assert found(root / "project") == ["a.js"]
    git(root, "init", "-q")
    assert found(root / "project") == ["a.js"]

"""File changes that are easy to get wrong, through a real sandbox, a fork and an apply."""

import os
import sys

import pytest

from forkback import Repo
from tests.support.files import GIT, commit_all, git, sh, state, write

LISTING = (
    "find . -mindepth 1 -printf '%p %y %m %T@ %l\\n' | sort; find . -type f | sort | xargs cat"
)


def test_a_heredoc_and_sed_are_captured(repo, main, workspace):
    sh(main, "cat > note.txt <<'END'\nhello\nEND\nsed -i s/Says/Shouts/ README.md")
    assert (
        sh(repo.fork(main, "copy"), "cat note.txt; tail -1 README.md") == "hello\nShouts hello.\n"
    )
    assert not (workspace / "note.txt").exists()
    assert repo.apply(main).paths == ("README.md", "note.txt")


def test_a_virtual_environment_and_odd_links_stay_links(repo, main, workspace):
    sh(main, f"{sys.executable} -m venv --without-pip .venv; ln -s gone dangling; ln -s /etc top")
    copy = repo.fork(main, "copy")
    assert sh(copy, "readlink dangling top; .venv/bin/python -c 'print(1)'") == "gone\n/etc\n1\n"
    repo.apply(copy, all=True)
    assert [os.readlink(workspace / name) for name in ("dangling", "top")] == ["gone", "/etc"]
    assert (workspace / ".venv/bin/python").is_symlink()


def test_old_files_of_a_remade_directory_stay_gone(repo, main, workspace):
    side = repo.fork(main, "side")
    sh(side, "rm -rf src; mkdir src; echo new > src/new.py")
    assert sh(repo.fork(side, "copy"), "ls src") == "new.py\n"
    sh(main, "touch other")
    repo.merge(side, main)
    assert sh(main, "ls src") == "new.py\n"
    repo.apply(main)
    assert os.listdir(workspace / "src") == ["new.py"]


def test_a_file_that_becomes_a_directory_and_back(repo, main, workspace):
    sh(main, "rm README.md; mkdir README.md; echo inner > README.md/part")
    as_directory = main.head
    sh(main, "rm -r README.md; echo flat > README.md")
    as_file = main.head
    for _ in range(2):
        main.revert(as_directory)
        repo.apply(main)
        assert (
            sh(main, "cat README.md/part")
            == (workspace / "README.md/part").read_text()
            == "inner\n"
        )
        main.revert(as_file)
        repo.apply(main)
        assert sh(main, "cat README.md") == (workspace / "README.md").read_text() == "flat\n"


def test_a_fork_has_ignored_files_private_modes_and_empty_directories(workspace):
    write(
        workspace, {".gitignore": "node_modules/\n", "node_modules/left/index.js": "1", "key": "k"}
    )
    (workspace / "key").chmod(0o600)
    (workspace / "empty").mkdir()
    with Repo.open(workspace) as repo:
        main = repo.branch()
        sh(main, "mkdir hollow; (umask 77; echo 2 > node_modules/secret.js)")
        listing = sh(main, LISTING)
        assert sh(repo.fork(main, "copy"), LISTING) == listing
    for entry in ("./key f 600", "./empty d", "./hollow d", "secret.js f 600", "left/index.js f"):
        assert entry in listing


@pytest.mark.parametrize(
    "rename", ["git mv src lib", f"{sys.executable} -c \"import os; os.rename('src', 'lib')\""]
)
def test_a_directory_from_an_earlier_step_can_be_renamed(repo, workspace, rename):
    commit_all(workspace)
    sh(repo.branch(), "echo more > src/more.py")
    copy = repo.fork("main", "copy")
    sh(copy, rename)
    assert (
        sh(repo.fork(copy, "again"), "ls . lib") == ".:\nREADME.md\nlib\n\nlib:\napp.py\nmore.py\n"
    )
    repo.apply(copy)
    assert sorted(os.listdir(workspace / "lib")) == ["app.py", "more.py"]
    assert not (workspace / "src").exists()


@pytest.mark.parametrize(
    "change", ["rm -rf vendor", "mv vendor moved", f"cd vendor; echo 2 > f; {GIT} commit -qam Two"]
)
def test_a_nested_repository_is_never_altered(repo, workspace, change):
    write(workspace, {"vendor/f": "1\n"})
    commit_all(workspace / "vendor")
    before = state(workspace / "vendor/.git")
    sh(repo.branch(), change)
    assert "vendor/.git" in " ".join(repo.apply("main", all=True).notices)
    assert state(workspace / "vendor/.git") == before
    assert not (workspace / "moved/.git").exists()


def test_the_users_files_and_commits_outlive_an_apply_and_its_undo(repo, workspace):
    commit_all(workspace)
    sh(repo.branch(), f"mkdir docs; echo a > docs/agent.md; git add -A; {GIT} commit -qm Agent")
    write(workspace, {"mine.txt": "mine"})
    commit_all(workspace)
    history = state(workspace / ".git")
    repo.apply("main")
    write(workspace, {"docs/user.md": "u"})
    repo.undo()
    assert state(workspace / ".git") == history
    assert b"Agent" not in git(workspace, "log")
    assert (workspace / "mine.txt").exists()
    assert os.listdir(workspace / "docs") == ["user.md"]

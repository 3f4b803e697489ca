"""Settling conflicts with --ours, --theirs and --markers, and applying a part of a branch."""

import sqlite3
import sys
from contextlib import closing

import pytest

from forkback.errors import ConflictError, UsageError
from forkback.snapshot import lines
from forkback.snapshot.resolution import Resolution
from tests.support.files import sh, state, write

LINES = "1\n2\n3\n4\n5\n6\n7\n"
OURS = {"text": "ours\n2\n3\n4\n5\n6\nlast\n", "new": "ours\n", "binary": "\0ours", "kept": "ours"}
THEIRS = {"text": "theirs\n2\n3\nfour\n5\n6\n7\n", "new": "theirs\n", "binary": "\0theirs"}
THEIRS |= {"gone": "theirs"}
BASE = {"text": LINES, "binary": "\0", "kept": "", "gone": ""}


def codes(report):
    return {notice.code for notice in report.notices}


def edit_branch(branch, contents, removed):
    for name, text in contents.items():
        sh(branch, f"printf {text!r} > {name}".replace("\\x00", "\\000"))
    sh(branch, f"rm {removed}")


def edit_workspace(workspace, contents, removed):
    write(workspace, contents)
    (workspace / removed).unlink()


def expected(choice, ours, theirs):
    marked = f"<<<<<<< {ours}\nours\n=======\ntheirs\n>>>>>>> {theirs}\n"
    first = marked if choice == "markers" else f"{choice}\n"
    return {
        "text": first + "2\n3\nfour\n5\n6\nlast\n",
        "new": first,
        "binary": "\0theirs" if choice == "theirs" else "\0ours",
        "kept": None if choice == "theirs" else "ours",
        "gone": None if choice == "ours" else "theirs",
    }


def in_branch(branch, names):
    done = {name: branch.exec(f"cat {name}") for name in names}
    return {name: None if each.exit_code else each.output for name, each in done.items()}


@pytest.mark.parametrize("choice", ["ours", "theirs", "markers"])
def test_apply_settles_only_what_conflicts_and_undo_takes_it_back(repo, workspace, choice):
    write(workspace, BASE)
    edit_branch(repo.branch(), THEIRS, "kept")
    edit_workspace(workspace, OURS, "gone")
    before = state(workspace)
    with pytest.raises(ConflictError, match=r"(?s)--markers.*--ours.*workspace.*--theirs.*main"):
        repo.apply("main")
    assert state(workspace) == before
    report = repo.apply("main", on_conflict=choice)
    wanted = expected(choice, "the workspace", "main")
    paths = {name: workspace / name for name in wanted}
    assert {name: p.read_text() if p.exists() else None for name, p in paths.items()} == wanted
    marks = {"conflicts-marked", "conflicts-not-marked"}
    assert codes(report) == (marks if choice == "markers" else {"conflicts-settled"})
    assert "Nothing to apply" in repo.apply("main").summary
    repo.undo()
    assert state(workspace) == before


def test_sync_and_merge_settle_conflicts_with_the_branch_as_ours(repo, workspace):
    write(workspace, BASE)
    main = repo.branch()
    side = repo.fork(main, "side")
    edit_branch(main, OURS, "gone")
    edit_branch(side, THEIRS, "kept")
    edit_workspace(workspace, THEIRS, "kept")
    with pytest.raises(UsageError, match="on_conflict"):
        main.sync(on_conflict="mine")
    for choice in ("ours", "theirs", "markers"):
        main.sync(on_conflict=choice)
        wanted = expected(choice, "main", "the workspace")
        assert in_branch(main, wanted) == wanted
        repo.undo()
        repo.merge(side, main, on_conflict=choice)
        assert in_branch(main, wanted) == expected(choice, "main", "side")
        repo.undo()


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")]
)
def test_markers_follow_the_files_own_form(encoding, ending):
    def saved(text):
        return text.replace("\n", ending).encode(encoding)

    sides = map(saved, ("a\nb", "a\nsame\nx", "a\nsame\ny"))
    merged = lines.merge(*sides, Resolution("markers", "one", "two").settle)
    assert merged == saved("a\nsame\n<<<<<<< one\nx\n=======\ny\n>>>>>>> two\n")


def test_theirs_never_replaces_a_directory_with_the_users_files(repo, workspace):
    sh(repo.branch(), "rm -r src; echo file > src")
    write(workspace, {"src/mine": "mine"})
    with pytest.raises(ConflictError, match="--theirs cannot settle"):
        repo.apply("main", on_conflict="theirs")
    assert (workspace / "src/mine").exists()


def test_a_database_is_settled_whole_and_never_while_it_is_open(repo, workspace):
    add = "pragma journal_mode=wal; create table {} (x)"
    with closing(sqlite3.connect(workspace / "dev.db")) as database:
        database.executescript(add.format("base"))
    script = f"import os, sqlite3; c = sqlite3.connect('dev.db'); c.executescript('{add}')"
    sh(repo.branch(), f'touch other; {sys.executable} -c "{script.format("branch")}; os._exit(0)"')
    with closing(sqlite3.connect(workspace / "dev.db")) as database:
        database.executescript(add.format("user"))
        for choice in ("theirs", "markers"):
            with pytest.raises(ConflictError):
                repo.apply("main", on_conflict=choice)
    repo.apply("main", on_conflict="theirs", paths="dev.db")
    assert not (workspace / "other").exists()
    with closing(sqlite3.connect(workspace / "dev.db")) as database:
        assert [*database.execute("select name from sqlite_master")] == [("base",), ("branch",)]


def test_a_file_that_is_being_written_is_left_for_later_or_replaced(repo, workspace):
    sh(repo.branch(), "echo new > README.md; touch other")
    with open(workspace / "README.md", "a"):
        report = repo.apply("main", on_conflict="ours")
        assert (report.paths, codes(report)) == (("other",), {"skipped-in-use"})
        report = repo.apply("main", on_conflict="theirs")
        assert (report.paths, codes(report)) == (("README.md",), {"replaced-in-use"})


def test_paths_choose_a_part_and_a_later_apply_writes_the_rest(repo, main, workspace, cli):
    sh(main, "mkdir -p a/b; touch a/b/c a/b/d a/e ab; rm src/app.py; echo new > README.md")
    write(workspace, {"README.md": "mine\n"})
    assert repo.diff(main, paths=["a/b", workspace / "src"]).paths == (
        "a/b/c",
        "a/b/d",
        "src/app.py",
    )
    assert repo.apply(main, paths=["a/b/c"]).paths == ("a/b/c",)
    for revisions in (["main"], ["main~1", "main"]):
        patch = cli("diff", *revisions, "--", "e", cwd=workspace / "a").stdout
        assert patch.count("diff --git") == patch.count("diff --git a/a/e") == 1
    assert "2 files" in cli("apply", "main", ".", cwd=workspace / "a").stdout
    for wrong, message in (("nothing", "Neither side has"), ("../x", "outside the workspace")):
        with pytest.raises(UsageError, match=message):
            repo.apply(main, paths=[wrong])
    assert "Choose one" in cli("apply", "main", "--ours", "--theirs", status=2).stderr
    cli("apply", "main", "--theirs")
    assert repo.diff(main).paths == ()
    assert (workspace / "README.md").read_text() == "new\n" and (workspace / "ab").exists()


def test_a_changed_lock_file_says_what_to_run(repo, workspace):
    write(workspace, {".gitignore": "node_modules\n"})
    sh(repo.branch(), "mkdir -p web/node_modules/a; cd web; touch yarn.lock node_modules/a/uv.lock")
    [notice] = (each for each in repo.apply("main").notices if each.code == "install-needed")
    assert "`yarn install` in web" in notice
    repo.undo()
    assert "install-needed" not in codes(repo.apply("main", all=True))

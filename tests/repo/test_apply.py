import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from forkback import ConflictError, ForkbackError, Repo
from tests.support.files import commit_all, sh, state, write

NUMBERS = "".join(f"{number}\n" for number in range(1, 10))
MANY_KINDS = (
    "echo new > README.md; rm -r src; echo flat > src; rm numbers; mkdir -p numbers/deep;"
    "echo 1 > numbers/deep/one; ln -s src link; chmod +x .gitignore"
)


@pytest.fixture
def workspace(workspace):
    write(workspace, {"numbers": NUMBERS})
    return workspace


def edit(workspace, old, new):
    write(workspace, {"numbers": (workspace / "numbers").read_text().replace(old, new)})


def numbers(workspace):
    return " ".join((workspace / "numbers").read_text().split())


def test_edits_of_both_sides_merge_by_line_and_undo_takes_out_only_ours(repo, main, workspace):
    sh(main, "sed -i s/1/one/ numbers")
    edit(workspace, "5", "five")
    assert repo.apply(main).paths == ("numbers",)
    edit(workspace, "9", "nine")
    assert numbers(workspace) == "one 2 3 4 five 6 7 8 nine"
    repo.undo()
    assert numbers(workspace) == "1 2 3 4 five 6 7 8 nine"
    repo.redo()
    assert numbers(workspace) == "one 2 3 4 five 6 7 8 nine"


def test_a_conflict_writes_nothing_and_lists_the_paths(repo, main, workspace):
    sh(main, "sed -i s/5/agent/ numbers; echo a > both; echo fine > fine; rm README.md")
    edit(workspace, "5", "user")
    write(workspace, {"both": "u", "README.md": "edited"})
    before = state(workspace)
    with pytest.raises(ConflictError) as raised:
        repo.apply(main)
    assert raised.value.paths == ("README.md", "both", "numbers")
    assert state(workspace) == before


def test_an_undo_that_conflicts_changes_nothing_and_can_be_tried_again(repo, main, workspace):
    sh(main, "sed -i s/5/agent/ numbers")
    repo.apply(main)
    edit(workspace, "agent", "user")
    with pytest.raises(ConflictError, match="numbers"):
        repo.undo()
    edit(workspace, "user", "agent")
    repo.undo()
    assert (workspace / "numbers").read_text() == NUMBERS


def test_every_kind_of_change_is_written_and_taken_back(repo, main, workspace):
    before = state(workspace)
    sh(main, MANY_KINDS + "; mkdir -m 700 empty; mkdir shut; touch shut/in; chmod 500 shut/in")
    repo.apply(main)
    after = state(workspace)
    assert after["src"][1] == b"flat\n"
    assert after["numbers/deep/one"][1] == b"1\n"
    assert (after["link"][1], after["empty"][0], after["shut/in"][0]) == ("src", 0o40700, 0o100500)
    assert os.access(workspace / ".gitignore", os.X_OK)
    repo.undo()
    assert state(workspace) == before
    repo.redo()
    assert state(workspace) == after


def test_a_second_apply_writes_only_what_is_new(repo, main, workspace):
    sh(main, "sed -i s/1/one/ numbers")
    repo.apply(main)
    edit(workspace, "one", "uno")
    assert "Nothing to apply" in repo.apply(main).summary
    sh(main, "sed -i s/9/nine/ numbers")
    repo.apply(main)
    assert numbers(workspace) == "uno 2 3 4 5 6 7 8 nine"


def test_an_apply_after_a_revert_or_from_an_earlier_fork_takes_the_change_out(
    repo, main, workspace
):
    before, start = state(workspace), main.head
    sh(main, "echo 1 > added; rm numbers")
    repo.apply(main)
    assert repo.apply(repo.fork(start, "retry").name).paths == ("added", "numbers")
    assert state(workspace) == before
    repo.undo()
    main.revert(start)
    repo.apply(main)
    assert state(workspace) == before


def test_a_revert_past_a_sync_never_takes_out_the_users_edits(repo, main, workspace):
    start = main.head
    edit(workspace, "5", "five")
    write(workspace, {"mine": "mine"})
    main.sync()
    sh(main, "sed -i s/1/one/ numbers")
    repo.apply(main)
    main.revert(start)
    repo.apply(main)
    assert numbers(workspace) == "1 2 3 4 five 6 7 8 9"
    assert main.unsynced() == ("mine", "numbers")


@pytest.mark.parametrize("syncs_again", [False, True])
def test_a_revert_past_a_sync_gives_back_what_an_apply_did_to_the_users_edits(
    repo, main, workspace, syncs_again
):
    start = main.head
    edit(workspace, "5", "five")
    write(workspace, {"mine": "mine"})
    main.sync()
    before = state(workspace)
    sh(main, "mv mine moved; sed -i s/five/FIVE/ numbers")
    repo.apply(main)
    main.revert(start)
    assert "mine, numbers" in repo.diff(main).notices[0]
    if syncs_again:
        main.sync()
    assert repo.apply(main).paths == ("mine", "moved", "numbers")
    assert state(workspace) == before
    assert "Nothing to apply" in repo.apply(main).summary


@pytest.mark.parametrize("through", ["main", "side"])
def test_all_does_not_replace_an_ignored_file_that_the_branch_refused(
    repo, main, workspace, through
):
    repo.fork(main, "side")
    sh(main, "echo agent > a.log")
    write(workspace, {"a.log": "user"})
    repo.branch(through).sync()
    repo.merge(through, main)
    with pytest.raises(ConflictError, match=r"a\.log"):
        repo.apply(main, all=True)
    assert "Nothing to sync" in main.sync().summary


def test_a_file_that_the_user_restored_between_two_syncs_outlives_their_merge(
    repo, main, workspace
):
    side = repo.fork(main, "side")
    (workspace / "numbers").unlink()
    main.sync()
    write(workspace, {"numbers": NUMBERS, "other": "x"})
    side.sync()
    assert repo.merge(side, main).paths == ("numbers", "other")
    assert repo.apply(main).paths == ()


@pytest.mark.parametrize("change", ["echo late > numbers", "chmod 600 numbers"])
def test_an_edit_made_while_other_files_are_written_is_kept(
    repo, main, workspace, monkeypatch, change
):
    sh(main, "touch first; echo agent > numbers")
    rename, edited = os.rename, {}

    def edit_meanwhile(*arguments, **options):
        subprocess.run(change, shell=True, cwd=workspace, check=True)
        edited.update(state(workspace))
        rename(*arguments, **options)

    monkeypatch.setattr(os, "rename", edit_meanwhile)
    with pytest.raises(ForkbackError, match="numbers changed just as"):
        repo.apply(main)
    assert state(workspace)["numbers"] == edited["numbers"]
    assert not (workspace / "first").exists()


def test_what_is_skipped_is_named_and_all_still_writes_it_later(repo, main, workspace, tmp_path):
    sh(main, f"mkdir -p new/__pycache__; touch new/__pycache__/x a.log kept {tmp_path}/outside")
    sh(main, "git init -q; mkfifo pipe")
    report = repo.apply(main)
    assert report.paths == ("kept",)
    for skipped in ("a.log, new/__pycache__", ".git", "pipe", "outside the workspace"):
        assert skipped in " ".join(report.notices)
    assert repo.apply(main, all=True).paths == ("a.log", "new/__pycache__/x")
    assert not any(path.exists() for path in (workspace / ".git", tmp_path / "outside"))


def test_removing_the_ignore_file_does_not_expose_ignored_files(repo, workspace):
    write(workspace, {"precious.log": "keep"})
    sh(repo.branch(), "rm .gitignore precious.log")
    assert repo.apply("main").paths == (".gitignore",)
    assert repo.diff("main").paths == repo.apply("main").paths == ()


@pytest.mark.parametrize("reader", ["main", "side"])
@pytest.mark.parametrize("remover", ["branch", "user"])
def test_a_file_removed_while_ignored_survives_a_sync_that_exposes_it(
    repo, main, workspace, remover, reader
):
    write(workspace, {"old/precious.log": "keep"})
    main.sync()
    repo.fork(main, "side")
    sh(main, "rm -r old")
    if remover == "branch":
        sh(main, "rm .gitignore")
        repo.apply(main)
    else:
        (workspace / ".gitignore").unlink()
    write(workspace, {"notes": "mine"})
    repo.branch(reader).sync()
    repo.merge("side", main)
    repo.apply(main)
    assert (workspace / "old/precious.log").read_text() == "keep"
    sh(main, "rm old/precious.log")
    assert repo.apply(main).paths == ("old/precious.log",)


@pytest.mark.parametrize("through", ["sync", "merge"])
def test_a_directory_replaced_while_its_files_were_ignored_stops_what_would_expose_them(
    repo, main, workspace, through
):
    write(workspace, {"old/precious.log": "keep"})
    main.sync()
    side = repo.fork(main, "side")
    sh(main, "rm -r old; echo flat > old")
    (workspace / ".gitignore").unlink()
    side.sync()
    expose = main.sync if through == "sync" else lambda: repo.merge(side, main)
    with pytest.raises(ConflictError, match="Rename") as refused:
        expose()
    assert refused.value.paths == ("old",)
    sh(main, "mv old renamed")
    expose()
    assert repo.apply(main).paths == ("renamed",)
    assert (workspace / "old/precious.log").read_text() == "keep"


def test_a_removal_made_after_a_file_was_exposed_is_merged(repo, main, workspace):
    write(workspace, {"stale.log": "old"})
    main.sync()
    side = repo.fork(main, "side")
    (workspace / ".gitignore").unlink()
    side.sync()
    sh(side, "rm stale.log")
    repo.merge(side, main)
    assert repo.apply(main).paths == ("stale.log",)


def test_a_file_that_the_branch_added_to_git_by_force_is_written(repo, workspace):
    commit_all(workspace)
    sh(repo.branch(), "touch sample.log other.log; git add -f sample.log")
    assert repo.apply("main").paths == ("sample.log",)


def test_a_link_that_took_a_directorys_place_is_not_followed(repo, main, workspace, tmp_path):
    sh(main, "echo changed > src/app.py; touch src/new.py")
    shutil.move(workspace / "src", tmp_path / "elsewhere")
    (workspace / "src").symlink_to(tmp_path / "elsewhere")
    before = state(tmp_path / "elsewhere")
    with pytest.raises(ConflictError, match="src"):
        repo.apply(main)
    assert state(tmp_path / "elsewhere") == before


def test_the_mount_points_of_an_agent_s_sandbox_are_left_out_while_empty(repo, main):
    sh(main, "mkdir .aws src/.codex .agents empty; touch .agents/skill")
    assert repo.apply(main).paths == (".agents/skill", "empty")


def test_a_link_that_the_branch_made_a_directory_is_replaced(repo, workspace, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (workspace / "out").symlink_to(tmp_path / "elsewhere")
    sh(repo.branch(), "rm out; mkdir out; touch out/file")
    assert repo.apply("main").paths == ("out", "out/file")
    assert not os.listdir(tmp_path / "elsewhere")


def test_a_directory_with_the_users_own_files_is_neither_removed_nor_replaced(
    repo, main, workspace
):
    write(workspace, {"src/mine.py": "mine"})
    sh(main, "rm -r src")
    repo.apply(main)
    assert os.listdir(workspace / "src") == ["mine.py"]
    sh(main, "echo flat > src")
    with pytest.raises(ConflictError, match="src"):
        repo.apply(main)


def test_a_file_does_not_replace_a_nested_repository(repo, workspace):
    commit_all(workspace / "src")
    sh(repo.branch(), "rm -rf src; touch src")
    with pytest.raises(ConflictError, match="src"):
        repo.apply("main", all=True)


def test_a_change_of_case_keeps_the_file_where_case_is_ignored(repo, main, workspace, monkeypatch):
    """Such a disk is simulated: either spelling finds the file."""
    sh(main, "mv numbers NUMBERS")

    def ignoring_case(call):
        def find(name, *arguments, dir_fd=None, **options):
            if name in (b"numbers", b"NUMBERS"):
                present = (each for each in os.listdir(dir_fd) if each.lower() == "numbers")
                name = next(present, name)
            return call(name, *arguments, dir_fd=dir_fd, **options)

        return find

    for call in ("lstat", "open", "unlink"):
        monkeypatch.setattr(os, call, ignoring_case(getattr(os, call)))
    repo.apply(main)
    assert (workspace / "NUMBERS").read_text() == NUMBERS
    repo.undo()
    assert (workspace / "numbers").read_text() == NUMBERS


def test_written_files_are_fresh_and_have_no_set_id_bit(repo, main, workspace):
    sh(main, "echo x > old; touch -d 2001-01-01 old; chmod 4755 old")
    repo.apply(main)
    assert (workspace / "old").stat().st_mtime > time.time() - 3600
    assert (workspace / "old").stat().st_mode == 0o100755


def test_a_failed_write_is_explained_and_changes_nothing(repo, main, workspace, monkeypatch):
    """The full disk is simulated, at a moment when some files are already in place."""
    sh(main, MANY_KINDS)
    before, mkdir = state(workspace), os.mkdir

    def full(name, *arguments, **options):
        if name == b"deep":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        mkdir(name, *arguments, **options)

    with monkeypatch.context() as patched, pytest.raises(ForkbackError, match=r"deep.*Free some"):
        patched.setattr(os, "mkdir", full)
        repo.apply(main)
    assert state(workspace) == before
    assert repo.apply(main).paths


KILLED_APPLY = """
import os, sys
from forkback import Repo
repo, left = Repo.open(sys.argv[1]), int(sys.argv[2])
def count(event, arguments):
    global left
    if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink"):
        left -= 1
        if left < 0:
            os.kill(os.getpid(), 9)
sys.addaudithook(count)
repo.apply("main")
"""


def test_an_apply_killed_at_any_point_is_rolled_back_by_the_next_command(main, workspace):
    sh(main, MANY_KINDS)
    before, point = state(workspace), 0
    while status := subprocess.call([sys.executable, "-c", KILLED_APPLY, workspace, str(point)]):
        assert status == -signal.SIGKILL
        with Repo.open(workspace) as repo:
            assert "rolled back" in repo.notices[0]
        assert state(workspace) == before
        point += 1
    assert point > 8
    assert (workspace / "src").is_file()

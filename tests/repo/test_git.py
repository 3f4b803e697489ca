"""Commits in and out of a branch, with real Git as the judge on both sides."""

import os
import subprocess
import sys

import pytest

from forkback import Repo
from forkback.errors import ConflictError, ForkbackError, UsageError
from forkback.repo.repo import core_of
from forkback.snapshot.directory import Directory
from tests.support.files import commit_all, git, sh

LOCAL = "-c protocol.file.allow=always"
on_both_drivers = pytest.mark.parametrize("driver", [None, "portable"])


@pytest.fixture
def driver():
    return None


@pytest.fixture(autouse=True)
def environment(monkeypatch, driver):
    if driver:
        monkeypatch.setenv("FORKBACK_DRIVER", driver)
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "user")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "user@example.invalid")


@pytest.fixture
def workspace(workspace):
    git(workspace, "init", "-qb", "main")
    commit_all(workspace)
    return workspace


def host(directory, line, status=0):
    done = subprocess.run(["sh", "-ec", line], cwd=directory, text=True, capture_output=True)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def commit(name, text=None):
    """A shell line that commits one file, with the text as its message."""
    return f"echo {text or name} > {name} && git add {name} && git commit -qm {text or name}"


def sound(side, at="."):
    """Check the repository of a branch or a directory, and return its status and its subjects."""
    line = f"cd {at} && git fsck --no-dangling --no-progress && git status -s && echo @"
    line += " && git log --no-merges --format=%s"
    status, log = (host(side, line) if isinstance(side, os.PathLike) else sh(side, line)).split("@")
    return status, set(log.split())


def codes(report):
    return {notice.code for notice in report.notices}


@on_both_drivers
def test_a_conflicting_commit_is_resolved_in_the_branch(workspace, cli):
    def in_branch(line):
        return cli("exec", "--", "sh", "-c", line).stdout

    in_branch(f"{commit('a', 'first')} && {commit('README.md', 'second')}")
    host(workspace, commit("README.md", "third"))
    assert "forkback sync" in cli("apply", "main", "--commits", status=1).stderr
    assert "--markers" in cli("sync", status=1).stderr
    files, commits = cli("sync", "--markers").stderr.splitlines()
    assert "README.md" in files and "git commit" in commits
    marked = "<<<<<<< main\nsecond\n=======\nthird\n>>>>>>> the workspace\n"
    assert in_branch("git status -s; cat README.md") == "UU README.md\n" + marked
    in_branch("echo both > README.md && git commit -qa --no-edit")
    assert "main moved forward by 3 commits" in cli("apply", "main", "--commits").stdout
    assert sound(workspace) == ("", {"Work", "first", "second", "third"})
    assert (workspace / "README.md").read_text() == "both\n"


@on_both_drivers
def test_git_fetches_and_pulls_any_step(repo, main, workspace):
    sh(main, f"GIT_AUTHOR_NAME=Agent; {commit('a')}")
    sh(main, f"{commit('b')}; git gc -q")
    fetched = host(
        workspace, "git fetch -q forkback::main~1; git log -1 --format=%an:%s FETCH_HEAD"
    )
    assert fetched == "Agent:a\n"
    host(workspace / "src", "git pull -q forkback::main")
    assert sound(workspace) == ("", {"Work", "a", "b"})
    assert "nothing" in host(workspace, "git fetch forkback::nothing", status=128)
    assert "only be fetched" in host(workspace, "git push forkback::main main", status=128)
    # What was pulled is no edit of the user's, so the branch can go on with the same lines.
    sh(main, commit("a", "again"))
    host(workspace, commit("mine"))
    main.sync()
    sh(main, commit("b", "more"))
    repo.apply(main, commits=True)
    assert sound(workspace) == ("", {"Work", "a", "b", "again", "mine", "more"})


def test_apply_commits_leaves_the_rest_uncommitted_and_is_undone(repo, main, workspace):
    sh(main, f"git checkout -qb fix; {commit('a')}; echo more >> a; touch loose")
    host(workspace, "echo mine > staged; git add staged")
    before = sound(workspace)
    with pytest.raises(UsageError, match="paths or --commits"):
        repo.apply(main, commits=True, paths="a")
    repo.apply(main, commits=True)
    after = sound(workspace)
    assert after == (" M a\nA  staged\n?? loose\n", {"Work", "a"})
    assert git(workspace, "branch", "--show-current") == b"main\n"
    repo.undo()
    assert sound(workspace) == before
    repo.redo()
    assert sound(workspace) == after
    host(workspace, "git commit -qam later")
    with pytest.raises(ForkbackError, match="has moved on"):
        repo.undo()
    assert (workspace / "loose").exists()


def test_commits_follow_files_that_were_applied_and_may_be_amended(repo, main, workspace):
    sh(main, commit("a"))
    repo.apply(main)
    assert repo.apply(main, commits=True).paths == ()
    host(workspace, "git commit -q --amend -m reworded")
    main.sync()
    assert sound(main) == sound(workspace) == ("", {"Work", "reworded"})


def test_a_failed_apply_leaves_git_as_it_was(repo, main, workspace, monkeypatch):
    sh(main, commit("a"))
    host(workspace, "echo staged > a; git add a; rm a")
    with pytest.raises(ForkbackError, match="git restore --staged"):
        repo.apply(main, commits=True)
    host(workspace, "git reset -q")
    rewrite = Directory.rewrite

    def fail_once(*_):
        monkeypatch.setattr(Directory, "rewrite", rewrite)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Directory, "rewrite", fail_once)
    with pytest.raises(ForkbackError, match="No space"):
        repo.apply(main, commits=True)
    assert sound(workspace) == ("", {"Work"})


def test_no_hook_filter_or_setting_of_the_branch_runs_on_the_host(repo, workspace, tmp_path):
    git(workspace, "config", "core.hooksPath", "hooks")
    main, ran = repo.branch(), tmp_path / "ran"
    sh(
        main,
        f"""{commit("a")}; mkdir hooks; printf '#!/bin/sh\\ntouch {ran}\\ncat' > hooks/run
        chmod +x hooks/run; echo '* filter=x merge=x' > .gitattributes
        for hook in reference-transaction post-index-change; do
            cp hooks/run hooks/$hook; cp hooks/run .git/hooks/$hook
        done
        for key in core.fsmonitor uploadpack.packObjectsHook filter.x.clean merge.x.driver; do
            git config $key $PWD/hooks/run
        done""",
    )
    host(workspace, f"git fetch -q forkback::main; {commit('b')}")
    main.sync()
    repo.apply(main, commits=True)
    assert (workspace / "hooks/run").exists()
    repo.undo()
    assert not ran.exists() and b"filter" not in git(workspace, "config", "--local", "--list")


@on_both_drivers
def test_sync_keeps_the_branchs_repository_sound_and_true(main, workspace):
    sh(main, "touch README.md; git status")
    host(workspace, f"{commit('a')}; touch .git/index.lock .git/refs/heads/main.lock")
    assert main.sync().notices == ()
    assert sound(main) == ("", {"Work", "a"})
    sh(main, f"{commit('b')}; git gc -q; echo staged > s; git add s; echo edit >> b")
    host(workspace, "find .git -name '*.lock' -delete; git commit -q --amend -m amended")
    host(workspace, "git reflog expire --expire=now --all; git gc -q --prune=now")
    assert codes(main.sync()) == {"git-merge-made"}
    assert sound(main) == (" M b\nA  s\n", {"Work", "a", "b", "amended"})


def test_sync_merges_refs_and_stashes(repo, workspace):
    stash = "echo {0} > README.md; git stash push -qm {0}".format
    host(workspace, f"git branch both; git branch gone; git pack-refs --all; {stash('old')}")
    main = repo.branch()
    on_both = "git checkout -q both; {}; git checkout -q main".format
    sh(main, f"{on_both(commit('a'))}; git branch fix; {stash('ours')}; git pack-refs --all")
    host(workspace, f"{on_both(commit('b'))}; git branch -D gone; git tag -am one v1")
    host(workspace, f"git branch fix/typo; git stash drop; {stash('theirs')}")
    [notice] = main.sync().notices
    assert notice.code == "git-refs-set-aside" and "both as" in notice and "fix/typo as" in notice
    assert sound(main) == ("", {"Work"})
    assert sh(main, "git branch --format='%(refname:short)'; git tag") == "both\nfix\nmain\nv1\n"
    assert sh(main, "git stash list --format=%s") == "On main: theirs\nOn main: ours\n"
    assert {"a", "b"} <= set(sh(main, "git log --all --format=%s").split())


def test_sync_during_a_rebase_on_either_side(repo, main, workspace):
    rebase = "GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -qi HEAD~1"
    sh(main, "touch README.md; git status")
    host(workspace, f"{commit('a')}; {rebase}")
    main.sync()
    assert "rebase in progress" in sh(main, "git status")
    host(workspace, "git commit -q --amend -m edited; git rebase --continue")
    main.sync()
    assert "rebase" not in sh(main, "git status") and sound(main) == ("", {"Work", "edited"})
    sh(main, f"{commit('b')}; {rebase}")
    host(workspace, commit("c"))
    with pytest.raises(ConflictError, match="Finish or abort"):
        main.sync()
    sh(main, "git rebase --continue")
    main.sync()
    assert sound(main) == ("", {"Work", "edited", "b", "c"})


def test_an_aborted_merge_can_be_started_again(repo, main, workspace):
    sh(main, commit("a", "ours"))
    host(workspace, commit("a", "theirs"))
    main.sync(on_conflict="markers")
    sh(main, "git merge --abort; git gc -q --prune=now")
    with pytest.raises(ConflictError) as raised:
        repo.apply(main, commits=True)
    sh(main, str(raised.value).split("`")[-2] + " -X theirs --no-edit")
    repo.apply(main, commits=True)
    assert sound(workspace) == ("", {"Work", "ours", "theirs"})


@pytest.mark.parametrize("hashes", ["sha1", "sha256"])
def test_the_first_commit_of_a_repository_is_applied_and_undone(repo, workspace, hashes):
    host(workspace, f"rm -rf .git; git init -q --object-format={hashes}")
    sh(repo.branch(), "git add -A; git commit -qm first")
    repo.apply("main", commits=True)
    assert sound(workspace) == ("", {"first"})
    repo.undo()
    assert git(workspace, "for-each-ref") == git(workspace, "ls-files") == b""


def test_a_repository_that_git_cannot_read_is_kept_whole(main, workspace):
    head = sh(main, "git rev-parse HEAD; echo junk > .git/index")
    host(workspace, commit("a"))
    assert codes(main.sync()) == {"git-not-merged"}
    assert sh(main, "git rev-parse HEAD; cat a") == head + "a\n"


def test_merge_joins_the_commits_of_two_branches(repo, main):
    side = repo.fork(main, "side")
    sh(main, f"{commit('a')}; {commit('README.md', 'ours')}; git gc -q")
    sh(side, f"git checkout -qb side; {commit('b')}; {commit('README.md', 'theirs')}")
    sh(side, "touch .git/index.lock")
    repo.merge(side, main, on_conflict="theirs")
    assert sound(main) == ("", {"Work", "a", "b", "ours", "theirs"})
    assert sh(main, f"{commit('c')}; git show HEAD:README.md") == "theirs\n"


def test_a_shallow_clone_is_synced_deepened_and_applied(workspace, tmp_path):
    host(workspace, f"{commit('a')}; {commit('b')}; git clone -q --depth 1 file://$PWD ../clone")
    clone = tmp_path / "clone"
    with Repo.open(clone) as repo:
        main = repo.branch()
        sh(main, commit("c"))
        host(clone, f"git fetch -q --deepen 1; {commit('d')}")
        main.sync()
        repo.apply(main, commits=True)
        assert sound(main) == sound(clone) == ("", {"a", "b", "c", "d"})


@on_both_drivers
def test_a_linked_worktree_is_frozen_with_its_repository(workspace, tmp_path):
    host(workspace, "git worktree add -q ../linked")
    linked = tmp_path / "linked"
    with Repo.open(linked) as repo:
        main = repo.branch()
        host(linked, commit("k"))
        changed = sh(main, "echo x > README.md; git commit -qam x; git diff --name-only HEAD~1")
        assert changed == "README.md\n"
        main.sync()
        host(linked, "git fetch -q forkback::main")
        repo.apply(main, commits=True)
        assert sound(main) == sound(linked) == ("", {"Work", "k", "x"})
    assert (linked / ".git").is_file() and sound(workspace) == ("", {"Work"})


@on_both_drivers
def test_a_worktree_inside_the_workspace_is_synced(repo, workspace):
    host(workspace, "git worktree add -q inner; echo inner > .git/info/exclude")
    main = repo.branch()
    sh(main, f"cd inner; {commit('a')}")
    host(workspace / "inner", commit("b"))
    main.sync()
    assert sound(main, "inner") == ("", {"Work", "a", "b"})


@on_both_drivers
def test_submodules_are_synced_fetched_and_applied(repo, workspace):
    host(workspace, f"git clone -q . ../lib; git {LOCAL} submodule -q add $PWD/../lib lib")
    host(workspace, "git commit -qm added")
    main = repo.branch()
    sh(main, f"(cd lib; {commit('a')}); git commit -qam ours")
    host(workspace, f"(cd lib; {commit('b')}); git commit -qam theirs; git fetch -q forkback::main")
    assert host(workspace / "lib", "git fetch -q forkback::main; git show FETCH_HEAD:a") == "a\n"
    main.sync()
    repo.apply(main, commits=True)
    assert sound(main) == sound(workspace) == ("", {"Work", "added", "ours", "theirs"})
    assert sound(main, "lib") == sound(workspace, "lib") == ("", {"Work", "a", "b"})
    repo.undo()
    assert sound(workspace, "lib") == ("", {"Work", "b"}) and sound(workspace)[0] == ""
    with Repo.open(workspace / "lib") as inner:
        sh(inner.branch(), commit("c"))
        inner.apply("main", commits=True)
    assert sound(workspace, "lib") == ("", {"Work", "b", "c"})


def test_a_push_to_this_machine_says_that_it_stayed_in_the_branch(repo, workspace, tmp_path):
    host(workspace, "git init -q --bare ../remote.git")
    main = repo.branch()
    done = main.exec(f"git push -q {tmp_path}/remote.git main")
    if core_of(repo).driver.name == "linux":
        [notice] = done.notices
        assert notice.code == "git-write-in-branch" and f"{tmp_path}/remote.git" in notice
        assert main.exec(f"git clone -q --bare . {tmp_path}/own.git").notices == ()
    else:
        assert done.exit_code != 0
    assert git(tmp_path / "remote.git", "for-each-ref") == b""

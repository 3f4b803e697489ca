"""The branches' directories: what is reused, and how their paths are kept out of sight."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from forkback import Repo
from forkback.backends import operations as tools
from forkback.backends.branch import BranchBackend
from forkback.backends.protocol import Scope
from forkback.repo.repo import core_of, writer_of
from forkback.sandbox.portable import clone
from forkback.sandbox.portable.paths import OutputFilter, Paths
from forkback.sandbox.portable.pool import WorkDirPool
from forkback.snapshot.scan import scan_workspace
from tests.support.files import sh, state, write
from tests.support.waiting import wait_until


def directories(repo) -> list[Path]:
    return list(Path(core_of(repo).store.path).glob("cache/portable-*/*/files/*"))


def identity(path: Path) -> tuple[int, int]:
    return path.stat().st_ino, path.stat().st_ctime_ns


def test_a_revert_writes_only_what_changed_even_after_the_daemon_has_left(repo, main):
    start = main.head
    sh(main, "echo changed > README.md; mkdir -p new/deep; chmod 000 README.md new")
    changed, [directory] = main.head, directories(repo)
    untouched = identity(directory / "src/app.py")
    repo.stop()
    main.revert(start)
    assert sh(main, "ls; head -1 README.md") == "README.md\nsrc\n# Greeter\n"
    main.revert(changed)
    assert sh(main, "chmod 700 README.md new; cat README.md; ls new") == "changed\ndeep\n"
    assert (directories(repo), identity(directory / "src/app.py")) == ([directory], untouched)


def test_a_discarded_branch_hands_its_directory_on_and_nothing_else(repo, main):
    sh(old := repo.fork(main, "old"), 'touch mine "$TMPDIR/mine" "$XDG_CACHE_HOME/mine"')
    repo.discard(old)
    new = repo.fork(main, "new")
    assert sh(new, 'find . "$TMPDIR/" "$XDG_CACHE_HOME" -name mine') == ""
    assert len(directories(repo)) == 1
    repo.discard(new)
    repo.gc(keep_days=0)
    assert directories(repo) == []


def test_after_a_fork_of_a_large_workspace_the_next_one_finds_a_directory_filled(repo, workspace):
    def filled() -> set[Path]:
        return {each for each in directories(repo) if len(list(each.glob("many/*"))) == 1000}

    write(workspace, {f"many/{number}": str(number) for number in range(1000)})
    sh(main := repo.branch(), "true")
    assert len(directories(repo)) == 1
    sh(repo.fork(main, "first"), "touch mine")
    ahead = wait_until(lambda: len(found := filled()) == 3 and found)
    sh(main, "echo later > many/7; rm README.md")
    second = repo.fork(main, "second")
    assert sh(second, "touch second; ls; cat many/7 many/8") == "many\nsecond\nsrc\nlater\n8"
    assert any((each / "second").exists() for each in ahead)
    repo.gc()
    assert len(directories(repo)) == 3


def test_what_was_never_captured_does_not_survive_a_revert(repo, main):
    sh(main, "true")
    with writer_of(main) as writer:
        BranchBackend().bind(Scope(writer, repo.workspace)).run_shell("touch stray", 30)
        writer.sandbox.drop()
    assert sh(main, "ls") == "README.md\nsrc\n"


def test_a_virtual_environment_follows_its_branch(repo, main, workspace):
    python = os.path.realpath(sys.executable)
    script = 'printf \'#!%s\\nimport sys; print(sys.prefix, open("%s").read(), end="")\''
    sh(main, f'{python} -m venv --without-pip v; {script} "$PWD/v/bin/python" "$PWD/who" > v/bin/t')
    sh(main, 'chmod +x v/bin/t; echo main > who; ln -s "$PWD/who" link; pwd > where')
    side = repo.fork(main, "side")
    assert sh(side, "echo side > who; v/bin/t; cat link") == f"{workspace}/v side\nside\n"
    repo.apply(side, all=True)  # From Python 3.13, a virtual environment ignores itself.
    assert (workspace / "where").read_text() == f"{workspace}\n"
    assert os.readlink(workspace / "link") == f"{workspace}/who"
    assert (workspace / "v/bin/t").read_text().startswith(f"#!{workspace}/v/bin/python\n")


def test_awkward_paths_and_a_find_without_gnu_options(tmp_path, forkback_home, monkeypatch):
    workspace = tmp_path / "Ann's café (2)"
    shim = f'#!/bin/sh\ncase "$*" in *-printf*) exit 1;; esac; exec {shutil.which("find")} "$@"'
    write(tmp_path, {"bin/find": shim, f"{workspace.name}/.a b": f"see {workspace}/x\n"})
    (tmp_path / "bin/find").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("FORKBACK_HOME", f"{forkback_home}/my $home")
    with Repo.open(workspace) as repo:
        main = repo.branch()
        assert sh(main, f'mkdir "{workspace}/d"; cd d; pwd') == f"{workspace}/d\n"
        with writer_of(main) as writer:
            files = BranchBackend().bind(Scope(writer, repo.workspace))
            files.write(f"{workspace}/d/new", b"\0" + os.fsencode(workspace))
            assert files.read(f"{workspace}/d/new") == b"\0" + os.fsencode(workspace)
            size = (workspace / ".a b").stat().st_size
            assert sorted(files.entries(str(workspace))) == [
                (f"{workspace}/.a b", False, size),
                (f"{workspace}/d", True, 0),
            ]
            assert f"{workspace}/.a b" in tools.grep(files, f"{workspace}/x")
            assert files.walk(f"{workspace}/.a b") == [f"{workspace}/.a b"]
        repo.stop()


@pytest.mark.parametrize(
    ("line", "changes"),
    [
        ("cat /w/app/x", 1),
        ("cc -I/w/app '/w/app' a=/w/app:/w/app.", 4),
        ("/w/app2 /w/app-old /w/app.bak /other/w/app ./w/app", 0),
    ],
)
def test_only_whole_paths_are_translated_however_the_output_is_cut(line, changes):
    paths = Paths("/w/app", "/store/1", "/tmp/forkback-1")
    real = paths.into_line(line.encode())
    assert real.count(b"/store/1/files/app") == changes
    for cut in range(len(real)):
        stream = OutputFilter(paths.outward)
        assert stream.feed(real[:cut]) + stream.feed(real[cut:]) + stream.flush() == line.encode()


def test_only_a_file_that_is_as_it_was_scanned_is_cloned(repo, main, workspace, monkeypatch):
    """The clone itself is a copy here, as few filesystems under test can make one."""
    cloned = []

    def copy(source, parent, name):
        cloned.append(name)
        with open(os.open(name, os.O_WRONLY | os.O_CREAT, dir_fd=parent), "wb") as target:
            target.write(os.read(source, 1000))

    def has_settled():
        scan_workspace(core_of(repo).store, repo.workspace)
        place = pool.take("trial", snapshot)
        pool.discard(place)
        return len(set(cloned)) == 3

    monkeypatch.setattr(clone, "clone", copy)
    pool, snapshot = (
        WorkDirPool(core_of(repo).store, repo.workspace, daemon_lock=-1),
        core_of(repo).store.snapshot(main.head.snapshot),
    )
    wait_until(has_settled)
    expected = state(workspace)
    write(workspace, {"README.md": "edited since"})
    place = pool.take("main", snapshot)
    assert state(Path(place.paths.files)) == expected
    pool.discard(place)

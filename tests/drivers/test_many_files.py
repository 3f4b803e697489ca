"""A workspace large enough that threads and compiled code write and scan it."""

import os
import subprocess
import sys
import time

import pytest

from forkback import ForkbackError, Repo
from forkback.repo.repo import core_of
from forkback.sandbox.checkout import patch_directory
from forkback.sandbox.portable.sieve import sift
from forkback.snapshot import files
from forkback.snapshot.scan import scan_workspace, workspace_records
from forkback.snapshot.tree import EMPTY
from tests.support.files import sh, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has that code.")

DESCRIBE = """python3 -ISc '
import os, zlib
for top, folders, names in sorted(os.walk(".")):
    for path in sorted(os.path.join(top, name) for name in folders + names):
        s, is_link = os.lstat(path), os.path.islink(path)
        data = b"" if is_link or path[len(top) + 1:] in folders else open(path, "rb").read()
        links = os.readlink(path) if is_link else data and s.st_nlink
        extra = os.listxattr(path, follow_symlinks=False)
        facts = ascii((path, s.st_mode, s.st_uid, s.st_mtime_ns, links, extra, zlib.crc32(data)))
        print(zlib.crc32(facts.encode()))'"""
CHANGES = (
    "touch -r d1/1 time; echo X > d1/1; touch -r time d1/1; chmod 700 d2/2; echo more >> d3/3",
    "ln d4/4 d5/link; mv d6/5 d6/renamed; rm d7/6; echo new > d8/new; echo more >> d9/linked",
    "rm d5/link; chmod 755 d3/in; rm -r d3; mv d1/1 time; mv d1/2 d1/1; mv time d1/2",
)


@pytest.fixture(autouse=True)
def many_files(workspace):
    """Every folder has one of each odd kind, as the first few are written in the ordinary way."""
    for number in range(10):
        folder = workspace / f"d{number}"
        write(folder, {str(name): f"{name}\n" for name in range(100)})
        write(folder, {"empty": "", "large": os.urandom(100_000), "\udcff é": "x", "in/side": "x"})
        (folder / "symlink").symlink_to("1")
        (folder / "10").chmod(0o444)
        os.utime(folder / "11", ns=(0, -1_500_000_001 if number % 2 else 1))
        os.setxattr(folder / "12", "user.colour", b"red")
        if os.geteuid() == 0:
            os.chown(folder / "13", 1234, 1234)
        (folder / "13").chmod(0o4755)
        (folder / "in").chmod(0o555)
    os.link(workspace / "d0/0", workspace / "d9/linked")
    yield
    for folder in workspace.glob("d*/in"):
        folder.chmod(0o755)


@pytest.mark.parametrize(
    ("driver", "libraries"),
    [("linux", {"filler"}), ("portable", {"filler", "sieve"}), ("portable", set())],
)
def test_a_branch_and_its_forks_are_exact_with_or_without_a_compiler(
    workspace, forkback_home, tmp_path, monkeypatch, driver, libraries
):
    if not libraries:
        write(tmp_path, {"bin/cc": "#!/bin/sh\nexit 1"})
        (tmp_path / "bin/cc").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    with Repo.open(workspace, driver=driver) as repo:
        main = repo.branch()
        start = main.head.snapshot
        original = subprocess.check_output(DESCRIBE, shell=True, cwd=workspace, text=True)
        assert (sh(main, DESCRIBE), main.head.snapshot) == (original, start)
        for number, line in enumerate(CHANGES):
            seen = sh(main, f"set -e; {line}; {DESCRIBE}")
            assert sh(repo.fork(main, f"fork{number}"), DESCRIBE) == seen, line
    built = {path.name.partition("-")[0] for path in forkback_home.glob("*.so")}
    assert built & {"filler", "sieve"} == libraries


def test_the_sieve_names_what_changed_and_gives_up_on_a_record_that_is_cut(repo, workspace):
    time.sleep(0.05)
    scan_workspace(store := core_of(repo).store, repo.workspace)
    record = workspace_records(store).all()[b"d2"]
    (workspace / "d2/7").write_text("8\n")
    size = sum(each.lstat().st_size for each in (workspace / "d2").iterdir() if not each.is_dir())
    with files.directory(str(workspace / "d2")) as folder:
        names, size_of_others = sift(store, folder, record)
        assert (sorted(names), size_of_others) == ([b"7", b"in"], size - 2)
        assert not any(sift(store, folder, record[:end]) for end in range(0, len(record), 7))
        (workspace / "d2/7").unlink()
        assert sift(store, folder, record) is None


def test_a_fault_on_a_thread_is_raised_and_leaves_nothing_open(repo, main, tmp_path):
    store = core_of(repo).store
    tree = store.snapshot(main.head.snapshot).workspace
    for folder in (b"d8", b"d9"):
        large = store.trees.find(tree, folder + b"/large")
        store.database.write("DELETE FROM objects WHERE id = ?", large.content)
    (copy := tmp_path / "copy").mkdir()
    with files.directory(str(copy)) as root, pytest.raises(ForkbackError, match="forkback fsck"):
        patch_directory(store, root, EMPTY, tree.content)
    held = [os.path.realpath(each) for each in os.scandir("/proc/self/fd")]
    assert not [path for path in held if path.startswith(str(copy))]
    files.remove(str(copy))

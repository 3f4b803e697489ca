"""A workspace large enough that threads and compiled code write and scan it."""

import os
import re
import subprocess
import sys
import time

import pytest

from forkback import ForkbackError, Repo
from forkback.repo.repo import core_of
from forkback.sandbox.checkout import patch_directory
from forkback.sandbox.daemon.writers import Writers
from forkback.sandbox.portable.mirror import Index, Mirror
from forkback.sandbox.portable.paths import Paths
from forkback.sandbox.portable.sieve import sift
from forkback.snapshot import files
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
        os.utime(folder / "11", ns=(0, -1_500_000_001 if number in (8, 9) else 1))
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


@pytest.mark.parametrize("is_compiled", [True, False])
def test_the_sieve_passes_only_folders_in_which_nothing_changed_at_any_depth(
    repo, workspace, monkeypatch, is_compiled
):
    if not is_compiled:
        monkeypatch.setattr("forkback.sandbox.portable.sieve.load_library", lambda *_: None)
    store, top = core_of(repo).store, str(workspace)
    os.utime(workspace / "d8/11")  # The C code leaves times before 1970 to the scan.
    write(workspace, {f"d{number}/deep/er/file": "x" for number in range(10)})
    mirror = Mirror(store, Paths(top, "/nowhere", "/nowhere"), top, Index())

    def passed() -> set[str]:
        with files.directory(top) as root:
            found = sift(store, root, mirror.known.records, mirror.known.folders)
        return {os.fsdecode(path) for path in found if re.fullmatch(rb"d\d", path)}

    time.sleep(0.05)
    mirror.read(Writers())
    assert passed() == {f"d{number}" for number in range(1, 9)}  # The others hold a hard link.
    changes = """
        touch -r d1/deep/er/file time; printf y > d1/deep/er/file; touch -r time d1/deep/er/file
        chmod 700 d2/deep/er; touch d3/deep/er/new; rm d4/deep/er/file; ln d5/deep/er/file link
        mv d6/deep moved; ln -s ../moved d6/deep
    """
    subprocess.run(["sh", "-ec", changes], cwd=workspace, check=True)
    assert passed() == {"d7", "d8"}
    time.sleep(0.05)
    afresh = Mirror(store, Paths(top, "/nowhere", "/nowhere"), top, Index())
    for each in (mirror, afresh):
        each.read(Writers())
    assert mirror.known == afresh.known
    record = mirror.known.records[b"d7"]
    for end in range(0, len(record), 101) if is_compiled else ():
        mirror.known.records[b"d7"] = record[:end]
        assert "d7" not in passed()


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

"""What `apply` keeps of the user's files: identity, secrets, and what a program is writing."""

import mmap
import os
import signal
import struct
import subprocess
import sys

import pytest

from forkback import ConflictError, Repo
from tests.support.files import commit_all, sh, state, write

ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's attributes.")


def acl_for(user):
    """The owner and one other user may read and write, and nobody else, in the kernel's format."""
    rows = [(0x01, 6, -1), (0x02, 6, user), (0x04, 0, -1), (0x10, 6, -1), (0x20, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *row) for row in rows)


def identity(path):
    status = path.stat()
    attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return status.st_mode, status.st_uid, status.st_gid, status.st_nlink, attributes


def make_private(path):
    if os.geteuid() == 0:
        os.chown(path, 1234, 1235)
    path.chmod(0o600 if path.is_file() else 0o700)
    os.setxattr(path, ACL, acl_for(4321))
    os.setxattr(path, "user.origin", b"mine")


def codes(report):
    return [getattr(notice, "code", None) for notice in report.notices]


@linux_only
def test_a_changed_or_removed_file_keeps_its_acl_attributes_owner_and_links(
    repo, workspace, tmp_path
):
    names = ["alone", "appended", "edited", "removed", "unlinked"]
    write(workspace, dict.fromkeys(names, "old\n"))
    for name in names:
        make_private(workspace / name)
    twins = {
        "appended": workspace / "twin",
        "edited": tmp_path / "outside",
        "unlinked": workspace / "stays",
    }
    for name, twin in twins.items():
        os.link(workspace / name, twin)
    before = {name: identity(workspace / name) for name in names}
    sh(repo.branch(), "sed -i s/old/new/ alone edited; echo new >> appended; rm removed unlinked")

    def check(texts):
        for name, text in texts.items():
            assert (workspace / name).read_text() == text
            assert identity(workspace / name) == before[name]
            assert (workspace / name).samefile(twins.get(name, workspace / name))

    assert "hard-links-followed" in codes(repo.apply("main"))
    check({"alone": "new\n", "appended": "old\nnew\n", "edited": "new\n"})
    repo.undo()
    check(dict.fromkeys(names, "old\n"))
    repo.redo()
    check({"alone": "new\n", "appended": "old\nnew\n", "edited": "new\n"})


@linux_only
def test_a_new_file_takes_after_its_directory_and_keeps_the_branchs_links(repo, workspace):
    write(workspace, {"shared/old": "old", "gone/file": "x", "tool": "old"})
    for name in ("shared", "gone"):
        os.setxattr(workspace / name, DEFAULT_ACL, acl_for(4321))
    (workspace / "tool").chmod(0o4755)
    before = {name: identity(workspace / name) for name in ("gone", "shared/old", "tool")}
    tag = "import os; [os.setxattr(f, 'user.tag', b'1') for f in ('shared/new', 'README.md')]"
    sh(repo.branch(), "echo new | tee shared/new shared/old tool; ln src/app.py app.py; rm -r gone")
    sh(repo.branch(), f'{sys.executable} -c "{tag}"')
    assert "attributes alone: README.md" in " ".join(repo.apply("main").notices)
    assert sorted(os.listxattr(workspace / "shared/new")) == [ACL, "user.tag"]
    assert identity(workspace / "shared/old") == before["shared/old"]
    assert (workspace / "app.py").samefile(workspace / "src/app.py")
    assert (workspace / "tool").stat().st_mode == 0o100755
    repo.undo()
    assert {name: identity(workspace / name) for name in before} == before


def test_a_link_to_a_package_cache_is_broken_and_not_written_through(repo, workspace, tmp_path):
    write(workspace, {"node_modules/a/index.js": "old", "frozen": "old", "one": "old"})
    (workspace / "frozen").chmod(0o444)
    os.link(workspace / "node_modules/a/index.js", tmp_path / "cached")
    os.link(workspace / "frozen", tmp_path / "stored")
    os.link(workspace / "one", workspace / "two")
    sh(repo.branch(), "sed -i s/old/new/ node_modules/a/index.js frozen one; sed -i s/old/2/ two")
    assert codes(repo.apply("main")) == ["hard-links-parted"]
    assert (tmp_path / "cached").read_text() == (tmp_path / "stored").read_text() == "old"
    assert [(workspace / name).read_text() for name in ("frozen", "one", "two")] == [
        "new",
        "new",
        "2",
    ]


KILLED_IN_PLACE = """
import os, sys
from forkback import Repo
repo, left, write = Repo.open(sys.argv[1]), int(sys.argv[2]), os.write
def die_halfway(descriptor, data):
    global left
    if os.fstat(descriptor).st_nlink > 1 and (left := left - 1) < 0:
        write(descriptor, data[: len(data) // 2])
        os.kill(os.getpid(), 9)
    return write(descriptor, data)
os.write = die_halfway
repo.apply("main")
"""


@pytest.mark.parametrize("lines", [30_000, 100_000])
def test_a_kill_that_tears_a_linked_file_is_rolled_back(repo, workspace, tmp_path, lines):
    write(workspace, {"big": "".join(f"{number}\n" for number in range(60_000))})
    os.link(workspace / "big", tmp_path / "twin")
    sh(repo.branch(), f"seq 7 {lines} > big; touch added")
    before, point = state(workspace), 0
    while status := subprocess.call([sys.executable, "-c", KILLED_IN_PLACE, workspace, str(point)]):
        assert status == -signal.SIGKILL
        assert state(workspace)["big"] != before["big"]
        with Repo.open(workspace) as reopened:
            assert "rolled back" in reopened.notices[0]
        assert state(workspace) == before
        point += 1
    assert point and (tmp_path / "twin").read_text().endswith(f"\n{lines}\n")


@pytest.mark.parametrize(
    "exposing",
    [
        "echo x > .gitignore",
        "git add -f .env private local",
        "printf '!.env\\n!private/\\n!local\\n' >> .gitignore",
        "rm .gitignore; : > .git/info/exclude; git init -q private",
    ],
)
def test_what_the_user_ignores_stays_protected_whatever_the_branch_does(repo, workspace, exposing):
    write(workspace, {".gitignore": ".env\nprivate/\n"})
    commit_all(workspace)
    secrets = dict.fromkeys([".env", "private/key", "local"], "secret")
    write(workspace, {**secrets, ".git/info/exclude": "local\n"})
    main = repo.branch()
    sh(main, f"{exposing}; echo example | tee .env private/key local")
    for _ in range(3):  # The first apply may write the branch's rules, and a sync reads them back.
        assert "Skipped what Git ignores" in " ".join(repo.apply(main).notices)
        repo.apply(main)
        assert {name: (workspace / name).read_text() for name in secrets} == secrets
        write(workspace, {"notes": os.urandom(4).hex()})
        main.sync()
    assert repo.apply(main, all=True).paths == (".env", "local", "private/key")


def test_a_rule_that_the_user_added_after_the_branch_began_protects_too(repo, main, workspace):
    sh(main, "echo example | tee README.md .env")
    write(workspace, {".gitignore": "README.md\n.env\n", ".env": "secret"})
    assert repo.apply(main).paths == ()


@linux_only
def test_a_file_that_a_host_process_writes_is_neither_replaced_nor_removed(repo, workspace):
    write(workspace, {"log": "old\n", "mapped": "old\n", "read": "old\n"})
    sh(repo.branch(), "echo new | tee log read; rm mapped")
    before = state(workspace)
    with open(workspace / "log", "a") as log:
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)
    with open(workspace / "mapped", "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with open(workspace / "read"):
        with child, mapping, pytest.raises(ConflictError, match=f"cat .pid {child.pid}") as raised:
            repo.apply("main")
        assert raised.value.paths == ("log", "mapped")
        assert state(workspace) == before
        assert repo.apply("main").paths == ("log", "mapped", "read")
    with open(workspace / "log", "a"), pytest.raises(ConflictError, match="running program"):
        repo.undo()

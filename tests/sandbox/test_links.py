"""Hard links and extended attributes in the local drivers, beyond what the contract asks."""

import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from forkback import ConflictError, Repo
from forkback.repo.repo import core_of
from forkback.snapshot import hardlinks
from tests.support.files import commit_all, sh, write
from tests.support.metadata import LINKS_AND_XATTRS, SET_XATTR

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's attributes.")

MANY = 100
"""So many links in one directory stay in their layer, where a write would part them."""
MANY_STEPS = (
    "echo more >> store/0",
    "mv store/1 moved; echo more >> moved",
    "ln store/2 third",
    "echo more >> third",
    "sed -i s/3/three/ store/3",
    "rm store/4; echo new > store/4",
    "cp -a store/5 copy; echo more >> copy; mv copy store/5",
    "mv store/6 store/7",
    "echo more >> store/7",
    "echo more >> store/8; touch store/8",
    f"chmod 600 store/9; {SET_XATTR} store/10 user.a b",
    "rm store/11; ln -f store/12 store/13",
    "echo more >> store/12; echo more >> used/11; echo more >> used/0",
    "mv used renamed",
    "echo more >> renamed/20",
    "rm -r store; echo more >> renamed/21",
)
CONTENTS = "grep -r '' . | sort; find . -type f -perm 600 | sort"


@pytest.fixture(params=["linux", "portable"])
def repo(request, workspace):
    with Repo.open(workspace, driver=request.param) as opened:
        yield opened
        core_of(opened).driver.shut_down()


def on_host(directory, line):
    return subprocess.check_output(["bash", "-ec", line], cwd=directory).decode()


def link_many(root):
    write(root, {f"store/{number}": f"{number}\n" for number in range(MANY)})
    on_host(root, "cp -al store used")


def stored_links(repo, branch):
    store = core_of(repo).store
    groups = hardlinks.groups(store.trees, store.snapshot(branch.head.snapshot).workspace)
    assert all(entry.hard_link == hardlinks.tag(paths) for entry, paths in groups.items())
    return sorted(sorted(map(os.fsdecode, paths)) for paths in groups.values())


def acl_for(uid):
    entries = [(0x01, 6, -1), (0x02, 4, uid), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def drop_cache(repo):
    repo.stop()
    shutil.rmtree(Path(core_of(repo).store.path, "cache"))


def test_an_import_keeps_links_and_attributes_and_so_does_a_rebuilt_cache(
    repo, workspace, tmp_path
):
    on_host(workspace, f"ln README.md src/read; ln src/app.py {tmp_path}/outside; mkdir shared")
    os.setxattr(workspace / "src/app.py", "system.posix_acl_access", acl_for(os.geteuid()))
    os.setxattr(workspace / "shared", "system.posix_acl_default", acl_for(os.geteuid()))
    os.setxattr(workspace / "README.md", "user.origin", b"host")
    expected = on_host(workspace, LINKS_AND_XATTRS)
    os.setxattr(workspace / "src", "user.overlay.opaque", b"y")
    main = repo.branch("main")

    assert sh(main, f"echo 1 >> src/app.py; touch shared; {LINKS_AND_XATTRS}") == expected
    assert stored_links(repo, main) == [["README.md", "src/read"]]
    sh(main, 'cd "${TMPDIR:-/tmp}"; echo 1 > linked-a; ln linked-a linked-b')
    drop_cache(repo)
    assert sh(main, LINKS_AND_XATTRS) == expected
    assert sh(main, 'cd "${TMPDIR:-/tmp}"; echo 2 >> linked-a; cat linked-b') == "1\n2\n"


def test_links_and_attributes_merge_sync_and_travel(repo, workspace, tmp_path):
    main = repo.branch("main")
    sh(main, f"echo 1 > a; echo 2 > p; ln p q; {SET_XATTR} README.md user.old x")
    side = repo.fork(main, "side")
    sh(main, f"ln a ours; echo 3 >> p; {SET_XATTR} README.md user.ours x")
    sh(side, f"ln a theirs; rm q; echo 4 >> README.md; {SET_XATTR} README.md user.theirs x")
    with pytest.raises(ConflictError, match="q"):
        repo.merge(side, main)
    sh(side, "echo 3 >> p")
    sh(main, "rm q")
    repo.merge(side, main)
    on_host(workspace, f"{SET_XATTR} src/app.py user.host x")
    main.sync()
    on_host(workspace, "ln .gitignore src/ignore")
    main.sync()

    expected = [
        ".gitignore src/ignore",
        "README.md user.old=x user.ours=x user.theirs=x",
        "a ours theirs",
        "src/app.py user.host=x",
    ]
    assert sh(main, LINKS_AND_XATTRS).splitlines() == expected
    assert stored_links(repo, main) == [[".gitignore", "src/ignore"], ["a", "ours", "theirs"]]
    repo.push(str(tmp_path / "remote"), "main")
    (tmp_path / "other").mkdir()
    with Repo.open(tmp_path / "other", driver=core_of(repo).driver.name) as other:
        other.pull(str(tmp_path / "remote"))
        assert sh(other.branch("main"), LINKS_AND_XATTRS).splitlines() == expected
        assert not other.fsck().problems
        core_of(other).driver.shut_down()


@pytest.mark.parametrize("way", ["forks", "one branch", "a live process"])
def test_many_links_end_each_step_as_on_a_plain_filesystem(repo, workspace, tmp_path, way):
    link_many(workspace)
    branch, plain = repo.branch("main"), tmp_path / "plain"
    on_host(tmp_path, f"cp -a {workspace} {plain}")
    if way == "a live process":
        sh(branch, "sleep 600 >/dev/null 2>&1 & mkdir /tmp/$$; cd /tmp/$$; touch $(seq 80)")
    look = f"{LINKS_AND_XATTRS}; {CONTENTS}"
    for number, line in enumerate(MANY_STEPS):
        done = branch.exec(line)
        assert done.exit_code == 0 and "hard links" not in " ".join(done.notices), (line, done)
        if way == "forks":
            branch = repo.fork(branch, f"fork{number}")
        expected = on_host(plain, f"{line}; {look}")
        assert sh(branch, look) == expected, line
    assert stored_links(repo, branch) == [["moved", "renamed/1"], ["renamed/2", "third"]]


@pytest.mark.parametrize("repo", ["linux"], indirect=True)
def test_links_made_in_an_earlier_step_follow_and_rival_writes_are_both_kept(repo):
    main = repo.branch("main")
    sh(main, f"mkdir store; for n in $(seq {MANY}); do echo $n > store/$n; done; cp -al store used")
    done = main.exec("echo a >> store/1; echo b >> used/1; echo c >> store/2")

    assert [notice.code for notice in done.notices] == ["hard-links-parted"]
    assert sh(main, "cat store/1 used/1 used/2") == "1\na\n1\nb\n2\nc\n"


@pytest.mark.parametrize("repo", ["linux"], indirect=True)
def test_git_clones_a_repository_from_an_earlier_step(repo, workspace):
    write(workspace, {f"many/{number}": f"{number}" for number in range(MANY)})
    commit_all(workspace)
    on_host(workspace, "git clone -q . first")

    assert sh(repo.branch("main"), "git clone -q . new && git -C new fsck && cat new/many/7") == "7"


@pytest.mark.parametrize("repo", ["linux"], indirect=True)
def test_a_fork_copies_none_of_many_links(repo, workspace):
    link_many(workspace)
    on_host(workspace, "ln README.md src/read")
    fork = repo.fork(repo.branch("main"), "fork")

    assert sh(fork, "echo 1 > README.md; cat src/read; stat -c %h used/0") == "1\n2\n"
    assert not list(Path(core_of(repo).store.path).glob("cache/*/containers/*/workspace/used"))


@pytest.mark.parametrize("repo", ["linux"], indirect=True)
def test_an_acl_for_another_user_is_kept_or_named_in_a_notice(repo, workspace):
    os.setxattr(workspace / "README.md", "system.posix_acl_access", acl_for(54321))
    done = repo.branch("main").exec(LINKS_AND_XATTRS)

    codes = [notice.code for notice in done.notices]
    if os.geteuid() == 0:
        assert (done.output, codes) == (on_host(workspace, LINKS_AND_XATTRS), [])
    else:
        assert (done.output, codes) == ("", ["metadata-not-restored"])

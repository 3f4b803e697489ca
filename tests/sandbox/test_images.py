"""Branches whose root is a container image, made here from Debian's BusyBox and musl."""

import asyncio
import io
import os
import tarfile

import pytest
import zstandard

from forkback import ForkbackError, Permissions, Repo
from forkback.errors import UsageError
from forkback.repo.repo import core_of
from forkback.sandbox.protocol import Job
from tests.support.images import (
    base_layer,
    entry,
    folder,
    hard_link,
    has_real_users,
    layer,
    symlink,
    write_archive,
    write_layout,
)

PROJECT = layer(entry("app/main.txt", "one\ntwo\n"), entry("etc/motd", "a\nb\nc\nd\ne\n"))
COUNTER = "n=0; while :; do read -r _ </tmp/in; n=$((n + 1)); echo $n >/tmp/out; done"
COUNT = "echo >/tmp/in; cat /tmp/out"


@pytest.fixture
def empty(tmp_path, forkback_home):
    (tmp_path / "empty").mkdir()
    with Repo.open(tmp_path / "empty", driver="linux") as opened:
        yield opened


@pytest.fixture
def image(tmp_path):
    return write_layout(tmp_path / "layout", [base_layer(), PROJECT], WorkingDir="/app")


def sh(branch, line, **options):
    done = branch.exec(line, timeout=20, **options)
    assert done.exit_code == 0, (done.output, done.notices)
    return done.output.strip()


def run(branch, job):
    sandbox = core_of(branch).driver.sandbox(branch.name)
    return sandbox.run(branch.head.snapshot, job).output.decode().strip()


def test_a_command_sees_the_layers_and_nothing_of_the_host(empty, tmp_path, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", "/of/the/host")
    lower = layer(
        *(entry(name, "old") for name in ("d/gone", "d/kept", "o/old", "w/old", "app/gone")),
        entry("app/kept", "kept"),
        hard_link("app/twin", "app/kept"),
    )
    upper = layer(
        *(entry(name) for name in ("d/.wh.gone", "o/new", "o/.wh..wh..opq", "app/.wh.gone")),
        entry(".wh.w"),
        entry("w/new"),
        entry("./d/tool", "x", mode=0o4750, uid=1000, gid=50),
        hard_link("d/twin", "d/tool"),
        entry("/app/marked", pax_headers={"SCHILY.xattr.user.note": "hello"}),
        folder("closed", mode=0o555),
        entry("closed/inside"),
        entry("d/pipe", kind=tarfile.FIFOTYPE),
        entry("d/disk", kind=tarfile.BLKTYPE),
        symlink("project", "/app"),
    )
    settings = {"Env": ["GREETING=it's here", "not.a.name=1"], "WorkingDir": "/project"}
    layers = [base_layer(), lower, upper]
    reference = write_layout(tmp_path / "a:b", layers, compress=zstandard.compress, **settings)
    task = empty.branch("task", image=reference)

    assert task.workdir == sh(task, "pwd") == "/app"
    assert sh(task, "echo * /d/* /o/* /w/* /closed/*").split() == [
        *("kept", "marked", "twin", "/d/kept", "/d/pipe", "/d/tool", "/d/twin"),
        *("/o/new", "/w/new", "/closed/inside"),
    ]
    assert sh(task, "stat -c '%a %u %g %h %Y' /d/twin") == "4750 1000 50 2 1700000000"
    assert sh(task, "stat -c %h twin; stat -c %a /closed /tmp") == "2\n555\n1777"
    snapshot = core_of(empty).snapshot(task.head)
    marked = core_of(empty).store.trees.find(snapshot.workspace, b"marked")
    assert marked.xattrs == ((b"user.note", b"hello"),)
    assert sh(task, 'echo "$GREETING $HOME $(id -u) $VIRTUAL_ENV"') == "it's here /root 0"
    assert sh(task, f"ls /bin/bash /usr/bin/python3 {tmp_path} 2>&1 | grep -c 'No such'") == "3"
    assert sh(task, "on-musl; grep -c localhost /etc/hosts") == "musl 02"
    assert task.read_file("kept") == b"kept"
    assert ("one-user" in [notice.code for notice in task.notices]) != has_real_users()
    assert sh(empty.branch("host"), "test -e /bin/on-musl || pwd") == empty.workspace


def test_the_whole_root_forks_reverts_and_merges_with_live_processes(empty, image):
    task = empty.branch("task", image=image)
    sh(task, f"mkfifo /tmp/in /tmp/out; sh -c '{COUNTER}' >/dev/null 2>&1 &")
    assert sh(task, COUNT) == "1"
    live = task.head
    left, right = (empty.fork(task, name, strict=True) for name in ("left", "right"))
    assert [sh(left, COUNT), sh(left, COUNT), sh(right, COUNT)] == ["2", "3", "2"]

    sh(left, "sed -i s/a/A/ /etc/motd; rm /bin/vi; echo three >>main.txt; mv /home /moved")
    sh(right, "sed -i s/e/E/ /etc/motd; test -e /bin/vi; mkdir /opt; echo new >/opt/file")
    assert empty.diff(left).paths == ("main.txt",)
    assert b" two\n+three\n" in empty.diff(left).patch
    empty.merge(left, right)
    merged = "cat /etc/motd /opt/file; ls /moved; ls /bin/vi /home 2>/dev/null; tail -1 main.txt"
    assert sh(right, merged).split() == [*"AbcdE", "new", "app", "three"]
    assert sh(right, COUNT) == "3"
    empty.stop(right)
    assert sh(empty.fork(right, "later", strict=True), f"{merged}; {COUNT}").split()[-2:] == [
        "three",
        "4",
    ]

    left.revert(live, strict=True)
    assert sh(left, f"ls /bin/vi; head -1 /etc/motd; {COUNT}").split() == ["/bin/vi", "a", "2"]
    with pytest.raises(UsageError, match="cannot be merged into one from the host"):
        empty.merge(left, empty.branch("host"))


def test_users_and_owners(empty, tmp_path):
    task = empty.branch("task", image=write_layout(tmp_path / "i", [base_layer()], User="app"))
    assert sh(task, "touch a; echo $(id -u) $HOME $PWD; env -i /bin/on-musl").split() == [
        *("1000", "/home/app", "/workspace", "musl", "1000")
    ]
    task.write_file("b", b"")
    assert sh(task, "stat -c %U b") == "app"
    assert sh(task, "echo $(id -u) $(id -g)", user="7:staff") == "7 50"
    as_root = "touch /f; chown app:staff /f; id -u"
    assert sh(task, as_root, user=0) == "0"
    assert sh(task, f"a={'x' * 300_000}; echo ${{#a}} $# $(id -u)") == "300000 0 1000"
    assert bool(task.exec("touch /root/a").exit_code) == has_real_users()
    assert not empty.replay(task, verify=True).differs
    with pytest.raises(UsageError, match="no user 'nobody'"):
        task.exec("true", user="nobody")
    assert asyncio.run(task.aexec("id -un; cat", stdin="in", user="root")).stdout == "root\nin"
    sh(task, "sleep 600 >/dev/null 2>&1 &")
    # Narrower permissions restart the process, which must come back as the same user.
    fork = empty.fork(task, "fork", permissions=Permissions(network=["none"]))
    assert sh(fork, "stat -c '%U %G' /f", user="root") == "app staff"
    [process] = core_of(empty).driver.running()["fork"]
    assert (process.command, process.user.uid) == ("sleep 600", 1000)


def test_the_images_user_can_write_the_users_files(empty, tmp_path):
    owner = {"uid": 1000, "gid": 1000}
    project = layer(folder("app", **owner), entry("app/f", "1\n", **owner), entry("app/roots"))
    image = write_layout(tmp_path / "i", [base_layer(), project], User="app", WorkingDir="/app")
    (mine := tmp_path / "empty/mine").mkdir()
    (mine / "a").touch()
    (mine / "link").symlink_to("a")
    task = empty.branch(image=image)
    sh(task, "echo 2 | tee -a f mine/a mine/b")
    sh(task, "echo 2 | tee given roots; chown 7:50 given", user="root")
    empty.apply(task)
    (mine / "new").mkdir()
    for path in ("f", "mine/a", "mine/new/c", "given", "roots"):
        (mine.parent / path).write_text("edited\n")
    assert len(task.sync().paths) == 5
    sh(task, "echo 3 | tee -a f mine/a mine/new/c mine/new/d")
    owners = sh(task, "stat -c %u:%g f mine/new/c given", user="root")
    assert owners.split() == ["1000:1000", "1000:1000", "7:50"]
    assert sh(task, "stat -c %u roots", user="root") == "0"
    assert empty.apply(task).paths == ("f", "mine/a", "mine/new/c", "mine/new/d")
    assert task.unsynced() == task.sync().paths == ()
    for path in (mine.parent / "f", mine / "new/d"):
        assert (path.stat().st_uid, os.listxattr(path)) == (os.geteuid(), [])


@pytest.mark.parametrize("path", ["tests", "/app/tests", "/project/tests", "/app", "/project"])
def test_a_permission_names_a_path_of_the_image(empty, tmp_path, path):
    project = layer(entry("app/tests/a"), entry("keys/a", "secret"), symlink("project", "/app"))
    image = write_layout(tmp_path / "i", [base_layer(), project], WorkingDir="/app")
    rules = Permissions(read_only=[path, "/bin"], hidden=["/keys"])
    plain = empty.branch(image=image)
    for task in (
        empty.branch("new", image=image, permissions=rules),
        empty.fork(plain, "fork", permissions=rules),
    ):
        assert task.exec("touch tests/a /bin/a /usr/bin/a").output.count("Read-only") == 2
        assert "No such file" in task.exec("cat /keys/a").output
        with pytest.raises(UsageError, match="can only be narrowed"):
            empty.fork(task, "wider", permissions=Permissions(read_write=["/app/tests/a"]))
    with pytest.raises(UsageError, match="/kyes does not exist"):
        empty.fork(plain, "typo", permissions=Permissions(hidden=["/kyes"]))


def test_a_permission_does_not_follow_a_symlink_that_the_branch_set(empty, tmp_path):
    versions = layer(entry("opt/v1/conf"), entry("opt/v2/conf"), symlink("opt/current", "v1"))
    task = empty.branch(image=write_layout(tmp_path / "i", [base_layer(), versions]))
    on_host = empty.branch("host")
    sh(task, "ln -sfn v2 /opt/current; ln -s /opt new")
    sh(on_host, "ln -s /etc new")
    for branch, path in (task, "/opt/current/conf"), (task, "/workspace/new"), (on_host, "new"):
        with pytest.raises(UsageError, match="is a symlink to"):
            empty.fork(branch, "fork", permissions=Permissions(hidden=[path]))
    fork = empty.fork(task, "fork", permissions=Permissions(hidden=["/opt/v2"]))
    assert "No such file" in fork.exec("cat /opt/current/conf").output


def test_terminals_and_concurrent_jobs_need_no_program_of_the_host(empty, image):
    task = empty.branch("task", image=image, permissions=Permissions(read_only=["."]))
    assert "Read-only" in task.exec("touch a").output
    assert run(task, Job("cat main.txt", concurrent=True)) == "one\ntwo"
    pid = int(run(task, Job("tty; read -r line; echo got $line; sleep 600", detached=True)))
    sandbox = core_of(empty).driver.sandbox("task")
    reply = sandbox.write_process(task.head.snapshot, pid, b"keys\n")
    assert b"got keys" in reply + sandbox.read_process(task.head.snapshot, pid)


def test_the_users_directory_lies_over_the_workdir(cli, workspace, image):
    def forkback(*arguments, **options):
        return cli(*arguments, env={"FORKBACK_DRIVER": "linux"}, **options)

    done = forkback("exec", "--image", image, "--", "ls")
    assert done.stdout.split() == ["README.md", "main.txt", "src"]
    inner = ("exec", "-C", workspace, "--image", image, "--", "sh", "-c", "pwd; echo 1 >new")
    done = forkback(*inner, cwd=workspace / "src")
    assert (done.stdout, done.stderr) == ("/app/src\n", "")
    (workspace / "mine").write_text("mine\n")
    forkback("sync", "main")
    assert forkback("exec", "--", "cat", "mine", "main.txt").stdout == "mine\none\ntwo\n"
    forkback("apply", "main")
    assert (workspace / "src/new").read_text() == "1\n"
    assert not (workspace / "main.txt").exists()

    other = forkback("exec", "--image", image, "--workdir", "/srv", "--", "true", status=125)
    assert "main exists already" in other.stderr
    portable = ("exec", "--driver", "portable")
    assert "only the linux driver" in cli(*portable, "--", "true", status=125).stderr
    refused = cli(*portable, "-b", "new", "--image", image, "--", "true", status=125)
    assert "only the linux driver" in refused.stderr


def test_apply_writes_only_the_files_of_the_image_that_changed(empty, tmp_path):
    names = ("pkg/edited", "pkg/same", "old/removed", "old/same", "both")
    project = layer(*(entry(f"app/{name}", "a\nb\nc\n") for name in names))
    image = write_layout(tmp_path / "i", [base_layer(), project], WorkingDir="/app")
    task, mine = empty.branch(image=image), tmp_path / "empty"

    def files():
        return {str(p.relative_to(mine)): p.is_dir() or p.read_text() for p in mine.rglob("*")}

    sh(task, "sed -i s/a/A/ pkg/edited both; rm old/removed")
    (mine / "both").write_text("a\nb\nC\n")
    empty.apply(task)
    assert files() == {"pkg": True, "pkg/edited": "A\nb\nc\n", "both": "A\nb\nC\n"}
    empty.undo()
    assert files() == {"both": "a\nb\nC\n"}
    empty.redo()
    assert task.sync().paths == ("both",)
    assert sh(task, "echo */*; echo d >>pkg/edited") == "old/same pkg/edited pkg/same"
    assert empty.apply(task).paths == ("pkg/edited",)
    assert files()["pkg/edited"] == "A\nb\nc\nd\n"


@pytest.mark.parametrize("removed", ["old/a", "old", "*"])
def test_a_removal_of_the_images_files_is_applied_once(empty, tmp_path, removed):
    project = layer(*(entry(f"app/{name}", "text") for name in ("old/a", "old/b", "kept")))
    task = empty.branch(
        image=write_layout(tmp_path / "i", [base_layer(), project], WorkingDir="/app")
    )
    whole, left = task.head, sh(task, f"rm -r {removed}; find . | sort")
    assert "old/a" in (gone := empty.diff(task).paths)
    empty.apply(task)
    assert empty.diff(task).paths == task.unsynced() == ()
    empty.undo()
    assert empty.diff(task).paths == gone
    empty.redo()
    (tmp_path / "empty/mine").touch()
    assert task.sync().paths == ("mine",)
    assert empty.diff(task).paths == task.sync().paths == ()
    assert sh(task, "rm mine; find . | sort") == left
    task.revert(whole)
    assert empty.apply(task).paths == gone
    assert (tmp_path / "empty/old/a").read_text() == "text"


def test_a_workdir_that_the_image_lacks_is_a_notice(empty, cli, image):
    typo = cli("exec", "--driver=linux", "--image", image, "--workdir", "/hom/app", "--", "true")
    assert "has no /hom/app" in typo.stderr and "If you meant /home," in typo.stderr
    for name, workdir in ("named", "/home/app"), ("default", None):
        notices = empty.branch(name, image=image, workdir=workdir).notices
        assert "workdir-missing" not in [notice.code for notice in notices]


def test_a_database_that_came_with_the_image_is_merged_whole(empty, tmp_path):
    data = layer(*(entry(f"data/{name}", "0\n") for name in ("PG_VERSION", "table", "log")))
    left = empty.branch(image=write_layout(tmp_path / "i", [base_layer(), data]))
    right = empty.fork(left, "right")
    sh(left, "echo left >/data/table")
    sh(right, "echo right >/data/log")
    [notice] = empty.merge(left, right).notices
    assert notice.endswith("right keeps its own: /data.")
    assert sh(right, "cat /data/table /data/log") == "0\nright"


def test_a_merge_leaves_a_running_server_its_data_and_shared_memory(empty, image):
    left = empty.branch(image=image)
    sh(left, "mkdir /live /idle; echo 0 | tee /live/PG_VERSION /idle/PG_VERSION /dev/shm/segment")
    sh(left, "sleep 600 >/dev/null 2>&1 & echo $! >/live/postmaster.pid")
    right = empty.fork(left, "right", strict=True)
    sh(left, "echo 1 | tee /live/PG_VERSION /idle/PG_VERSION /dev/shm/segment")
    [notice] = empty.merge(left, right).notices
    assert notice.endswith("open, so it keeps its own: /live.")
    assert sh(right, "cat /live/PG_VERSION /dev/shm/segment /idle/PG_VERSION") == "0\n0\n1"


def test_archives_and_directories(empty, tmp_path):
    archive = write_archive(tmp_path / "image.tar", [base_layer(), PROJECT], Env=["A=1"])
    saved = empty.branch("saved", image=archive, workdir="/app")
    assert sh(saved, "echo $A; cat main.txt") == "1\none\ntwo"

    root = tmp_path / "root"
    with tarfile.open(fileobj=io.BytesIO(base_layer())) as content:
        content.extractall(root, filter="fully_trusted")
    (root / "version").write_text("1")
    first = empty.branch("first", image=f"rootfs:{root}")
    (root / "version").write_text("22")
    second = empty.branch("second", image=f"rootfs:{root}")
    assert [sh(each, "cat /version") for each in (first, second)] == ["1", "22"]


def test_bad_images_are_refused_and_leave_nothing(empty, tmp_path, forkback_home, monkeypatch):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("mine")
    attempts = {
        "leads out of the root": [entry("a/../../../../../escaped")],
        "leads through a symlink": [symlink("a", str(outside)), entry("a/escaped")],
        "'b' leads through": [symlink("a", str(outside)), hard_link("b", "a/file")],
        "'b' leads out": [hard_link("b", "../../../../stores")],
        "whiteout with no name": [entry("a/.wh...")],
    }
    for number, (problem, entries) in enumerate(attempts.items()):
        with pytest.raises(ForkbackError, match=problem):
            empty.branch(image=write_layout(tmp_path / str(number), [layer(*entries)]))
    assert [(path.name, path.stat().st_nlink) for path in outside.iterdir()] == [("file", 1)]

    reference = write_layout(tmp_path / "damaged", [PROJECT], compress=bytes)
    blob = max((tmp_path / "damaged/blobs/sha256").iterdir(), key=lambda path: path.stat().st_size)
    blob.write_bytes(PROJECT.replace(b"one", b"uno"))
    with pytest.raises(ForkbackError, match="does not match its content"):
        empty.branch(image=reference)
    monkeypatch.setenv("FORKBACK_MAX_IMAGE_BYTES", "1M")
    with pytest.raises(UsageError, match="FORKBACK_MAX_IMAGE_BYTES"):
        empty.branch(image=write_layout(tmp_path / "large", [layer(entry("a", bytes(2 << 20)))]))
    assert not list(forkback_home.glob("images/layers/*")) + list(forkback_home.glob("*/staging"))

    # No mistake in reading a reference may reach a real registry.
    monkeypatch.delattr("forkback.sandbox.linux.images.registry.RegistryImage.manifest")
    for reference, problem in {
        write_layout(tmp_path / "bare", [PROJECT]): "no /bin/sh",
        f"oci:{tmp_path}/bare:other": "Its tags are: latest",
        f"oci:{tmp_path}/missing": "Cannot read the image",
        f"docker-archive:{outside}/file": "Cannot use the image",
        "--help": "names no image",
        "sha256:abcd": "not a whole digest",
        "oci-archive:image.tar": "names no image",
    }.items():
        with pytest.raises(ForkbackError, match=problem):
            empty.branch(image=reference)
    with pytest.raises(UsageError, match="/ cannot be the workdir"):
        empty.branch(image=write_layout(tmp_path / "sh", [layer(entry("bin/sh"))]), workdir="/")
    with pytest.raises(UsageError, match="/bin/sh is a file in the image"):
        empty.branch(image=f"oci:{tmp_path}/sh", workdir="/bin/sh/below")
    assert not empty.branches()


def test_layers_are_shared_between_stores_and_freed_by_gc(empty, workspace, image, forkback_home):
    def layers():
        return len(list(forkback_home.glob("images/layers/*")))

    sh(empty.branch(image=image), "true")
    with Repo.open(workspace, driver="linux") as other:
        sibling = write_layout(workspace.parent / "sibling", [base_layer(), layer(entry("own"))])
        other.branch(image=sibling)
        assert layers() == 3
        empty.gc(keep_days=0)
        assert layers() == 3
        empty.discard("main")
        empty.gc(keep_days=0)
        assert layers() == 2
        assert sh(other.branch(), "ls /own") == "/own"
        assert sh(empty.branch(image=image), "head -1 /etc/motd") == "a"


def test_a_push_names_the_image_by_digest(empty, image, tmp_path, monkeypatch):
    sh(empty.branch(image=image), "echo kept >/root/note; echo three >>main.txt")
    empty.push(tmp_path / "remote", yes=True)
    assert sum(path.stat().st_size for path in (tmp_path / "remote").rglob("*")) < 200_000
    digest = core_of(empty).snapshot(empty.branch().head).base_image.digest

    monkeypatch.setenv("FORKBACK_HOME", str(tmp_path / "other-machine"))
    (tmp_path / "there").mkdir()
    with Repo.open(tmp_path / "there", driver="linux") as there:
        try:
            [notice] = there.pull(tmp_path / "remote").notices
            assert notice.code == "image-missing"
            assert there.diff("main").paths == ("main.txt",)
            with pytest.raises(ForkbackError, match=digest):
                there.branch().exec("true")
            with pytest.raises(UsageError, match=f"exists already, and needs the image {digest}"):
                there.branch(image=write_layout(tmp_path / "other", [base_layer()]))
            assert sh(there.branch(image=image), "cat /root/note; pwd") == "kept\n/app"
            assert b" two\n+three\n" in there.diff("main").patch
            assert not there.branch().sync().paths
            assert there.apply("main").paths == ("main.txt",)
        finally:
            there.stop()

"""What a framework needs from a branch: files as bytes, trees, input, streams and async forms."""

import asyncio
import errno
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from forkback import ForkbackError, Repo
from forkback.repo.repo import core_of, writer_of
from forkback.sandbox import copying
from forkback.sandbox.file_server import LARGEST_FILE
from forkback.trace.commit import encode


@pytest.fixture(params=[None, "portable"], ids=["best", "portable"])
def main(request, workspace):
    with Repo.open(workspace, driver=request.param) as repo:
        yield repo.branch("main")


def event_size(commit):
    return len(encode(commit.event, (), b"", 0)[1])


def test_files_are_exact_bytes_and_failures_are_the_systems_own(main, workspace):
    data = bytes(range(256)) + os.fsencode(workspace) + b"\r\n"
    main.write_file("new/deep/\udcff", data)
    assert main.read_file(workspace / "new/deep/\udcff") == data
    assert main.head.type == "write" and len(main.log()) == 2
    assert not (workspace / "new").exists()
    main.exec("mkfifo pipe")
    for path, code in ("none", errno.ENOENT), ("src", errno.EISDIR), ("pipe", errno.EINVAL):
        with pytest.raises(OSError) as raised:
            main.read_file(path)
        assert raised.value.errno == code and path in str(raised.value)
    with pytest.raises(OSError, match="limit of 5 bytes"):
        main.read_file("README.md", limit=5)
    with pytest.raises(IsADirectoryError):
        main.write_file("src", "text")
    assert "Is a directory" in main.head.event.summary()
    with pytest.raises(FileNotFoundError):
        main.upload(workspace / "none", "x")
    with pytest.raises(TypeError):
        main.write_file("a", 5)
    assert main.repo.replay(main, verify=True).differs is None


def test_a_tree_goes_in_and_comes_out_whole(main, tmp_path):
    tree, back = tmp_path / "tree", tmp_path / "new" / "back"
    (tree / "empty").mkdir(parents=True)
    (tree / ".git").mkdir()
    large = os.urandom(1000) * (LARGEST_FILE // 1000 + 1)
    files = {"large": large, ".git/a b\n": b"1", "nothing": b"", "run": b"#!/bin/sh\necho ran"}
    for name, data in files.items():
        (tree / name).write_bytes(data)
    (tree / "run").chmod(0o4751)
    os.utime(tree / "run", ns=(5, 10**18))
    (tree / "link").symlink_to("../nowhere")
    os.mkfifo(tree / "pipe")

    (notice,) = main.upload(tree, "src").notices
    assert notice.code == "not-copied" and "pipe" in notice and event_size(main.head) < 500
    fork = main.repo.fork(main, "fork")
    assert fork.exec("src/run").output == "ran\n" and fork.read_file("src/large") == large
    fork.download("src", back)
    assert set(os.listdir(back)) == {*os.listdir(tree), "app.py"} - {"pipe"}
    assert all((back / name).read_bytes() == data for name, data in files.items())
    status = (back / "run").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_mtime_ns) == (0o751, 10**18)
    assert os.readlink(back / "link") == "../nowhere"

    fork.upload(tree / "run", "bin/other")
    fork.download("bin/other", tmp_path / "one" / "file")
    assert (tmp_path / "one" / "file").read_bytes() == files["run"]


def test_a_download_writes_nothing_outside_its_target(main, tmp_path):
    outside, target = tmp_path / "outside", tmp_path / "target"
    outside.mkdir()
    (outside / "kept").write_text("kept")
    main.exec(f"mkdir out; ln -s {outside} out/folder; ln -s {outside}/kept out/file")
    main.download("out", target)
    os.link(outside / "kept", target / "hard")
    main.exec("cd out; rm *; echo new | tee file hard")
    main.download("out", target)
    assert (target / "file").read_text() == (target / "hard").read_text() == "new\n"
    main.exec("mkdir out/folder; echo new >out/folder/kept")
    with pytest.raises(OSError):
        main.download("out", target)
    assert [(each.name, each.read_text()) for each in outside.iterdir()] == [("kept", "kept")]
    assert sorted(os.listdir(target)) == ["file", "folder", "hard"]


@pytest.mark.parametrize("name", [b"../x", b"/x", b"a/../../x"])
def test_a_name_that_leads_out_of_the_tree_is_refused(name):
    written = []
    with pytest.raises(OSError, match="leads out"):
        listing = [b"%d 0 1 0 %s" % (stat.S_IFREG, name)]
        copying.copy(lambda *_: listing, lambda *call: written.append(call), follow=False)
    assert not written


def test_paths_are_described_and_resolved_as_a_command_sees_them(main, workspace):
    main.exec('ln -s "$PWD/src" link; ln -s / root')
    top = main.workdir
    with writer_of(main) as writer, writer.files() as files:
        assert files.stat(f"{top}/link").is_dir
        assert files.stat(f"{top}/README.md").size == (workspace / "README.md").stat().st_size
        paths = (f"{top}/link/new", f"{top}/link/..", f"{top}/root", "/")
        assert [files.real_path(path, top) for path in paths] == [f"{top}/src/new", top, "/", "/"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user without an image")
def test_files_are_reached_as_the_named_user(repo, tmp_path):
    if not core_of(repo).driver.capabilities.images:
        pytest.skip("only the linux driver can change user")
    work = repo.branch("work")
    work.exec("mkdir -m 777 /opt/open; umask 077; echo secret >/opt/open/private")
    work.write_file("/opt/open/written", "1", user="nobody")
    work.upload(__file__, "/opt/open/uploaded", user=65534)
    assert work.exec("stat -c %U /opt/open/*").output.split() == ["root", "nobody", "nobody"]
    with pytest.raises(PermissionError):
        work.read_file("/opt/open/private", user="nobody")
    with pytest.raises(PermissionError):
        work.download("/opt/open/private", tmp_path / "copy", user="nobody")


def test_input_is_stored_outside_the_event_and_streams_come_apart(main):
    data = os.urandom(100_000)
    line = "wc -c | tr -d ' '; echo err >&2"
    for done in main.exec(line, stdin=data), asyncio.run(main.aexec(line, stdin=data)):
        assert (done.stdout, done.stderr) == ("100000\n", "err\n")
        assert sorted(done.output.split()) == ["100000", "err"] and event_size(done.commit) < 500
    assert main.exec("echo a; echo b >&2", separate=True).stderr == "b\n"
    together = main.exec("echo a; echo b >&2; echo c")
    assert (together.output, together.stdout, together.stderr) == ("a\nb\nc\n", "a\nb\nc\n", "")
    main.repo.gc(keep_days=0)
    replay = main.repo.replay(main, verify=True)
    assert (replay.differs, replay.notices) == (None, ())


def test_threads_run_commands_side_by_side_until_an_interrupt(main):
    with ThreadPoolExecutor() as pool:
        heard = threading.Event()
        line = "echo up >&2; until [ -e go ]; do sleep 0.02; done; touch went; sleep 100"
        waiting = pool.submit(main.exec, line, concurrent=True, on_output=lambda *_: heard.set())
        assert heard.wait(30)
        main.exec("touch go; until [ -e went ]; do sleep 0.02; done", timeout=30)
        main.interrupt()
        done = waiting.result(30)
    assert (done.exit_code, done.stderr) == (130, "up\n")
    assert [step.event.exit_code for step in main.log()[:2]] == [130, 0]


@pytest.mark.asyncio
async def test_commands_run_side_by_side_until_a_cancel_or_a_discard(main):
    async def started(line):
        loop, heard = asyncio.get_running_loop(), asyncio.Event()
        hear = lambda *_: loop.call_soon_threadsafe(heard.set)  # noqa: E731
        task = asyncio.create_task(main.aexec(f"echo up; {line}", on_output=hear))
        await heard.wait()
        return task

    waiting = await started("until [ -s go ]; do sleep 0.02; done; cat go")
    results = await asyncio.gather(
        *(main.aexec(f"echo {n}") for n in range(3)),
        asyncio.to_thread(main.exec, "echo 3"),
        main.awrite_file("go", "went"),
    )
    assert [done.stdout for done in results[:4]] == ["0\n", "1\n", "2\n", "3\n"]
    assert (await waiting).stdout == "up\nwent" and await main.aread_file("go") == b"went"

    endless = await started("sleep 100")
    endless.cancel()
    with pytest.raises(asyncio.CancelledError):
        await endless
    assert main.head.event.interrupted and not main.repo.ps()

    endless = await started("sleep 100")
    await asyncio.to_thread(main.repo.discard, main)
    with pytest.raises(ForkbackError):
        await endless

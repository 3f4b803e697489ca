"""Backends on a real filesystem: the host's, and a branch's sandbox."""

import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from forkback import FilesystemBackend, LocalShellBackend
from forkback.backends import operations as tools
from forkback.backends.protocol import FileError, Files, Scope
from forkback.errors import UsageError
from tests.support.waiting import wait_until


@pytest.fixture(params=["local-shell", "sandbox"])
def files(request, bound) -> Files:
    return bound(request.param)


def test_the_tools_and_the_shell_see_the_same_files(files):
    def shell(line):
        return files.run_shell(f"cd {files.cwd} && {line}", 30).text

    shell("""
        echo needle > real; chmod 755 real; ln -s real link; ln real hard; ln -s nowhere dangling
        ln -s . loop; mkfifo fifo; truncate -s 40M huge; echo needle > "$(printf 'caf\\351')"
    """)
    found = tools.grep(files, "needle").replace(f"{files.cwd}/", "")
    assert found.split("\n") == ["caf\ufffd", "hard", "link", "real"]
    assert len(tools.ls(files).split("\n")) == 8
    for name, message in {"fifo": "Not a regular file", "huge": "limit of 32 MB"}.items():
        with pytest.raises(FileError, match=message):
            tools.read_file(files, name)
    with pytest.raises(FileError, match="Not a regular file"):
        tools.write_file(files, "fifo", "x")
    tools.edit_file(files, "link", "needle", "echo edited")
    tools.delete(files, "dangling")
    assert shell("test -L link && test ! -L dangling && ./real") == "edited\n"


def test_grep_goes_through_many_files(files):
    files.run_shell(f"cd {files.cwd}; for n in $(seq 600); do echo x > $n; done", 30)
    assert tools.grep(files, "x", glob="*0").count("\n") == 59
    assert len(list(files.scan(files.cwd, lambda path: True, [b"x"]))) == 600


def test_the_tools_need_none_of_the_branchs_programs(workspace, bound, monkeypatch):
    for program in ("find", "grep", "tar", "cat", "head"):
        (workspace / program).write_text("#!/bin/sh\necho unrecognized >&2; exit 1")
        (workspace / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{workspace}:{os.environ['PATH']}")
    files = bound("sandbox")
    tools.write_file(files, "note", "needle")
    assert tools.grep(files, "needle") == tools.glob(files, "*") == f"{files.cwd}/note"


def test_nothing_leads_out_of_a_virtual_root(root, tmp_path):
    outside = tmp_path / "root-sibling"
    outside.mkdir()
    (outside / "secret").write_text("secret")
    (root / "dir").symlink_to(outside)
    (root / "file").symlink_to("../root-sibling/secret")
    (root / "dangling").symlink_to(outside / "new")
    files = FilesystemBackend(root).bind(Scope())
    attempts = [
        (tools.read_file, "file"),
        (tools.read_file, "dir/secret"),
        (tools.ls, "dir"),
        (tools.grep, "secret", "dir"),
        (tools.glob, "dir/*"),
        (tools.write_file, "file", "x"),
        (tools.write_file, "dangling", "x"),
        (tools.write_file, "dir/new/file", "x"),
        (tools.edit_file, "file", "secret", "x"),
        (tools.delete, "dir/secret"),
    ]
    for tool, *arguments in attempts:
        with pytest.raises(FileError, match="outside the root"):
            tool(files, *arguments)
    for path in ("../root-sibling/secret", f"{outside}/secret", f"/{outside}/secret"):
        with pytest.raises(FileError, match="No such file"):
            tools.read_file(files, path)
    assert tools.grep(files, "secret").startswith("No matches")
    tools.delete(files, "file")
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("secret", "secret")]
    assert tools.read_text(FilesystemBackend(root, False).bind(Scope()), "dir/secret") == "secret"


def test_a_write_that_fails_midway_leaves_the_old_file(root):
    (root / "a").write_text("precious")
    scope, limits = Scope(), resource.getrlimit(resource.RLIMIT_FSIZE)
    files = FilesystemBackend(root).bind(scope)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(FileError, match="File too large"):
            tools.write_file(files, "a", "x" * 200_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in root.iterdir()] == ["precious"]
    assert scope.undo is None


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
def test_a_read_only_file_is_not_replaced(files):
    files.run_shell(f"cd {files.cwd}; echo kept > a; chmod 444 a", 30)
    with pytest.raises(FileError, match="Permission denied"):
        tools.write_file(files, "a", "x")
    assert tools.read_text(files, "a") == "kept\n"


def test_a_missing_root_is_refused(tmp_path):
    with pytest.raises(UsageError, match="nowhere is not a directory"):
        FilesystemBackend(tmp_path / "nowhere")


def test_the_host_shell_is_irreversible_and_gets_no_keys(root, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    scope = Scope()
    shell = LocalShellBackend(root, env={"MINE": "given"}).bind(scope).run_shell
    done = shell(r"cat; pwd; printf '%s\377' $MINE$OPENAI_API_KEY >&2; exit 3", 30)
    assert (done.exit_code, done.text) == (3, f"{root}\ngiven\ufffd")
    assert scope.effect == "irreversible"
    assert FilesystemBackend(root).bind(scope).run_shell is None


def test_the_host_shell_bounds_its_output(root):
    done = LocalShellBackend(root).bind(Scope()).run_shell("yes | head -c 5000000; echo end", 30)
    assert done.cut + 2**20 == 5_000_004
    assert "were cut" in done.text
    assert done.text.endswith("end\n")


def test_a_timeout_ends_the_command_but_earlier_background_work_lives_on(root):
    shell = LocalShellBackend(root).bind(Scope()).run_shell
    wait = "until [ -e go ]; do sleep 0.02; done"
    assert shell(f"({wait}; sleep 0.2; echo noise; touch alive) & echo hi", 30).text == "hi\n"
    done = shell(f"echo part; ({wait}; touch late); true", 1.5)
    assert (done.text, done.timed_out, done.exit_code) == ("part\n", True, 124)
    (root / "go").touch()
    while not (root / "alive").exists():
        time.sleep(0.02)
    assert not (root / "late").exists()


def test_a_cancelled_call_ends_its_command(root):
    scope = Scope()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(LocalShellBackend(root).bind(scope).run_shell, "sleep 100", None)
        wait_until(lambda: scope.interrupt() or running.done())
    assert (running.result().exit_code, running.result().timed_out) == (130, False)

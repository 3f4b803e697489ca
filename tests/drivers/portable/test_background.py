"""Background processes with no namespace to hold them."""

import os
import signal
import subprocess
import sys
import urllib.request

import psutil
import pytest

from forkback import ForkbackError
from forkback.repo.repo import core_of
from forkback.sandbox.portable.processes import MARK, ProcessTable
from tests.support.files import sh
from tests.support.waiting import is_alive, unique_sleep, wait_until

SERVER = """python3 -ISc '
import http.server as h, socketserver
server = socketserver.TCPServer(("127.0.0.1", 0), h.SimpleHTTPRequestHandler)
print(server.server_address[1], flush=True); server.serve_forever()' > port 2>/dev/null &"""
DAEMON = (
    "python3 -ISc 'import os, sys; os.fork() or (os.setsid(), os.execvp(\"sleep\", sys.argv[1:]))'"
)


def test_a_restarted_server_serves_its_own_branch_and_says_so(repo, main, cli):
    cli("exec", "--", "sh", "-c", f"echo main > who; {SERVER}")
    ports = [wait_until(lambda: sh(main, "cat port").split())[0]]
    assert "would restart" in cli("log").stdout
    side = repo.fork(main, "side")
    sh(side, "echo side > who")
    ports += wait_until(lambda: sh(side, "cat port").split()[1:])
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for branch, port in zip((main, side), ports, strict=True):
        assert core_of(repo).driver.sandbox(branch.name).ports() == (int(port),)
        with branch.forward(int(port), 0) as near:
            assert direct.open(f"http://127.0.0.1:{near}/who").read().decode() == f"{branch.name}\n"
    with pytest.raises(ForkbackError, match="Nothing listens"):
        core_of(repo).driver.sandbox("side").connect(side.head.snapshot, int(ports[0]))


def test_killing_the_daemon_ends_even_a_daemon_and_loses_no_step(repo, main):
    sleep = unique_sleep()
    sh(main, f"echo kept > file; {DAEMON} {sleep}")
    [listed] = wait_until(lambda: [each for each in repo.ps() if each.command == sleep])
    daemon = psutil.Process(listed.pid)
    subreaper = psutil.Process(int(sh(main, "echo $PPID"))).parent()
    assert core_of(repo).store.path in subreaper.parent().cmdline()
    subreaper.parent().kill()
    wait_until(lambda: not is_alive(daemon))
    assert sh(main, "cat file") == "kept\n"
    assert [each.command for each in repo.ps()] == [sleep]


def test_a_command_that_kills_its_parent_loses_no_file(main):
    assert main.exec("echo kept > file; kill -9 $PPID; sleep 60").exit_code == 137
    assert sh(main, "cat file") == "kept\n"


def test_where_orphans_cannot_be_adopted_they_are_known_by_session_and_mark():
    """This is the way of macOS."""
    line = f"(sleep 60; true) >/dev/null & {DAEMON} sleep 61 >/dev/null"
    table = ProcessTable(os.getpid(), mark := os.urandom(8).hex(), adopts=False)
    env = os.environ | {MARK: f"{mark}.1"}
    with subprocess.Popen(["bash", "-c", line], env=env, start_new_session=True) as job:
        table.sessions.add(job.pid)
        table.shell_lines.add(("bash", "-c", line))

    def seen():
        return sorted((table.sight(pid).argv[-1], t.is_copy) for pid, t in table.tasks().items())

    try:
        wait_until(lambda: seen() == [(line.encode(), True), (b"60", False), (b"61", False)])
    finally:
        table.send(table.tasks(), signal.SIGKILL)
    wait_until(lambda: not table.tasks())
    assert not table.sessions


@pytest.mark.skipif(sys.platform != "linux", reason="The linux driver needs Linux.")
def test_drivers_take_turns_on_one_store(cli):
    def run(driver, line, status=0):
        return cli("exec", "--driver", driver, "--", "sh", "-c", line, status=status)

    run("linux", "echo one > file; echo outside > ~/left-by-linux")
    second = run("portable", f'cat file; echo two > "$TMPDIR/file"; {(sleep := unique_sleep())} &')
    assert (second.stdout, "does not show" in second.stderr) == ("one\n", True)
    assert "`forkback stop`" in run("linux", "true", status=125).stderr
    assert sleep in cli("ps", "--driver", "linux").stdout
    cli("stop", "--driver", "linux")
    last = run("linux", "cat /tmp/forkback/file ~/left-by-linux; touch /tmp/anything")
    assert last.stdout == "two\noutside\n"
    assert "does not capture memory" in last.stderr

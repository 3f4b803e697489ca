"""What Landlock or Seatbelt refuses, tried on files and servers that these tests make."""

import os
import socket
import subprocess
import sys

import pytest

from forkback import ForkbackError, Permissions
from forkback.repo.repo import core_of
from forkback.sandbox.portable import landlock
from forkback.sandbox.portable.policy import System, this_system, unenforced
from tests.support.files import sh, state, write

SYSTEM = this_system()
confined = pytest.mark.skipif(
    not SYSTEM.has_seatbelt and SYSTEM.landlock < landlock.STOPS_SIGNALS,
    reason="This needs Seatbelt, or Linux 6.12 with Landlock.",
)


def python(code: str) -> str:
    return f"python3 -ISc 'import os, socket; {code}'"


def is_refused(branch, line: str) -> bool:
    done = branch.exec(line)
    refusals = ("Permission denied", "Operation not permitted")
    return done.exit_code != 0 and any(each in done.output for each in refusals)


@confined
def test_the_host_cannot_be_changed_and_secrets_cannot_be_read(
    repo, workspace, tmp_path, monkeypatch
):
    home = tmp_path / "home"
    write(home, {"notes": "mine\n", ".ssh/key": "secret", ".netrc": "secret"})
    monkeypatch.setenv("HOME", str(home))
    main, untouched = repo.branch(), state(tmp_path)
    assert sh(main, "cat ~/notes") == "mine\n"
    for line in (
        "echo x >> ~/notes",
        "touch ~/new",
        "rm ~/notes",
        "mv README.md ~",
        python(f'os.truncate("{home}/notes", 0)'),
        python(f'os.open("{home}/notes", os.O_RDONLY | os.O_TRUNC)'),
        "cat ~/.ssh/key",
        "cat ~/.netrc",
        f"cat {core_of(repo).store.path}/keeper.key",
        f"cd {tmp_path}; echo x > project/README.md",
    ):
        assert is_refused(main, line), line
    assert "only to the workspace and $TMPDIR" in " ".join(main.head.event.notices)
    assert state(tmp_path) == untouched
    sh(main, python('os.rename("src", os.environ["TMPDIR"] + "/s"); os.truncate("README.md", 1)'))
    assert sh(repo.fork(main, "side"), 'ls "$TMPDIR/s"') == "app.py\n"


@confined
def test_commands_signal_one_another_and_nothing_else(main):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        assert is_refused(main, f"kill -0 {bystander.pid}")
    sh(main, f"kill {sh(main, 'sleep 60 & echo $!')}")


@confined
def test_stated_paths_hold_and_a_link_cannot_carry_a_rule_to_the_host(repo, main, tmp_path):
    write(tmp_path, {"host/out/kept": "kept", "token": "secret"})
    sh(main, "mkdir -p build/out")
    wanted = Permissions(read_only=["."], read_write=["build/out"], hidden=[tmp_path / "token"])
    side = repo.fork(main, "side", permissions=wanted)
    sh(side, "echo made > build/out/file")
    assert is_refused(side, "echo x > README.md")
    assert is_refused(side, f"cat {tmp_path}/token")
    sh(main, f"rm -r build; ln -s {tmp_path}/host build")
    linked = repo.fork(main, "linked", permissions=Permissions(read_only=["."]))
    assert is_refused(linked, "echo x > build/out/kept")


@confined
def test_no_network_and_no_socket_of_the_host(repo, main, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        local.bind("s")
        local.listen()
        connect = python(f'socket.create_connection(("127.0.0.1", {server.getsockname()[1]}))')
        sh(main, connect)
        offline = repo.fork(main, "offline", permissions=Permissions(network="none"))
        assert is_refused(offline, connect)
        unix = 'socket.socket(socket.AF_UNIX).connect("s")'
        sh(offline, python(f's = socket.socket(socket.AF_UNIX); s.bind("s"); s.listen(); {unix}'))
        if SYSTEM.has_seatbelt or SYSTEM.landlock >= landlock.CLOSES_SOCKETS:
            assert is_refused(main, f"cd {tmp_path}; {python(unix)}")


def test_the_daemon_answers_only_to_its_key(repo, main, monkeypatch):
    sh(main, "true")
    monkeypatch.chdir(core_of(repo).store.path)
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect("keeper.sock")
        caller.sendall(bytes(16))
        assert caller.recv(100) == b""


def test_a_client_that_ignores_no_proxy_reaches_the_branchs_own_server(repo, workspace):
    (workspace / "serve.py").write_text(
        "import http.server as h\n"
        "server = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler)\n"
        "print(server.server_port, flush=True)\n"
        "server.serve_forever()\n"
    )
    main = repo.branch()
    sh(main, "python3 serve.py >port 2>/dev/null & until [ -s port ]; do sleep 0.02; done")
    assert "Greeter" in sh(main, "curl -fsS --noproxy '' 127.0.0.1:$(cat port)/README.md")
    assert main.head.event.connections == ()


def test_the_proxy_logs_what_it_allows_and_a_gap_needs_an_opt_out(repo):
    with pytest.raises(ForkbackError, match=r"portable driver cannot enforce.*memory"):
        repo.branch(permissions=Permissions(memory="1G"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        wanted = Permissions(network=[address], memory="1G", allow_unenforced=True)
        main = repo.branch(permissions=wanted)
        ask = python(
            's = socket.create_connection(("127.0.0.1", os.environ["http_proxy"].split(":")[2])); '
            f's.sendall(b"CONNECT {address} HTTP/1.1\\r\\n\\r\\n"); print(s.recv(12))'
        )
        assert "200" in sh(main, ask)
    assert main.head.event.connections == (address,)
    assert "cannot enforce" in " ".join(main.head.event.notices)


@pytest.mark.parametrize(
    ("permissions", "landlock_gap", "holds_on_macos"),
    [
        (Permissions(read_only=["/w"], read_write=["/w/build"]), "", True),
        (Permissions(hidden=[os.path.realpath(sys.executable)]), "", True),
        (Permissions(network="none"), "", True),
        (Permissions(read_only=["/w/README.md"]), "inside a writable folder", True),
        (Permissions(hidden=["/usr"]), "names in it", True),
        (Permissions(network=["example.invalid"]), "round the proxy", True),
        (Permissions(read_write=["/usr"]), "only the workspace", False),
        (Permissions(disk="1G"), "no limits", False),
    ],
)
def test_each_system_owns_up_to_what_it_cannot_hold(
    permissions, landlock_gap, holds_on_macos, monkeypatch
):
    monkeypatch.setattr(landlock, "can_close_network", lambda: True)
    gaps = unenforced(System(landlock=9), permissions, "/w")
    assert [landlock_gap in gap for gap in gaps] == [True] * bool(landlock_gap)
    assert bool(unenforced(System(has_seatbelt=True), permissions, "/w")) != holds_on_macos
    assert unenforced(System(), permissions, "/w")


def test_old_landlock_cannot_promise_read_only():
    [gap] = unenforced(System(landlock=2), Permissions(read_only=["/w"]), "/w")
    assert "truncated" in gap

"""Outbound traffic, to servers that the test runs on the host's loopback."""

import subprocess
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from forkback import Permissions
from forkback.repo.repo import core_of
from forkback.sandbox.linux.network.rules import PROXY_PORT
from forkback.sandbox.protocol import Job
from tests.support.files import sh

CURL = "curl -sS --noproxy ''"


@pytest.fixture
def server():
    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.end_headers()
            login = self.headers.get("Proxy-Authorization", "-")
            self.wfile.write(f"{self.path} {len(body)} {login}".encode())

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.fixture
def main(repo):
    return repo.branch("main", permissions=Permissions(network=["127.0.0.1", "localhost:1"]))


@pytest.mark.parametrize("network", ["public", "none", ["localhost:1"]])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_hosts_loopback_is_closed_unless_named(repo, server, network, host):
    target = server.replace("127.0.0.1", host)
    branch = repo.branch("closed", permissions=Permissions(network=network))
    curl = f"{CURL} --proxy 127.0.0.1:{PROXY_PORT} -f http://{target}/"
    done = branch.exec(f"{CURL} http://{target}/ || {curl} || {curl} --proxytunnel")
    assert done.exit_code != 0 and done.commit.event.connections == ()
    assert f"{target} was refused" in done.notices[0] and "--network" in done.notices[0]


def test_git_clones_from_an_allowed_host(repo, tmp_path):
    origin = tmp_path / "origin"
    commit = "git -c user.name=t -c user.email=t@example.com commit -qm one"
    setup = f"git init -q; echo hi >file; git add file; {commit}; git update-server-info"
    origin.mkdir()
    subprocess.run(setup, shell=True, cwd=origin, check=True)
    files = partial(SimpleHTTPRequestHandler, directory=origin)
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        host = f"127.0.0.1:{running.server_port}"
        branch = repo.branch("clone", permissions=Permissions(network=[host]))
        done = branch.exec(
            f"no_proxy= NO_PROXY= git clone -q http://{host}/.git copy; cat copy/file"
        )
        running.shutdown()
    assert (done.output, done.commit.event.connections) == ("hi\n", (host,))


def test_a_named_port_of_the_host_is_on_the_branchs_loopback(repo, server):
    branch = repo.branch("named", permissions=Permissions(network=["public", server]))
    done = branch.exec(f"curl -sS http://{server}/a")
    assert (done.output, done.commit.event.connections) == ("/a 0 -", (server,))
    assert repo.branch("other").exec(f"curl http://{server}/").exit_code != 0


def test_the_users_package_index_counts_as_named(repo, server, monkeypatch, tmp_path):
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = http://{server}/simple\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    assert sh(repo.branch("usual"), f"curl -sS http://{server}/simple") == "/simple 0 -"
    offline = repo.fork("usual", "offline", permissions=Permissions(network="none"))
    assert offline.exec(f"curl {server} || {CURL} -f {server}").exit_code != 0


@pytest.mark.parametrize("tunnel", ["", "--proxytunnel"])
def test_a_connection_works_and_makes_its_step_irreversible(main, server, tunnel):
    upload = f"head -c 900000 /dev/zero | {CURL} {tunnel} --data-binary @- http://{server}/a?b"
    done = main.exec(upload)
    assert done.output == "/a?b 900000 -"
    assert (done.commit.event.connections, done.commit.event.effect) == ((server,), "irreversible")
    assert main.exec("true").commit.event.effect == "reversible"


def test_the_hosts_own_proxy_is_used_and_its_password_stays_outside(main, server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://user:secret@{server}")
    monkeypatch.setenv("no_proxy", "other.invalid")
    assert (
        sh(main, f"{CURL} http://localhost:1/x") == "http://localhost:1/x 0 Basic dXNlcjpzZWNyZXQ="
    )
    assert "secret@" not in sh(main, "env")


def test_the_network_can_be_off(repo, main, server):
    job = Job(f"{CURL} http://{server}/", network=False)
    assert (
        "network is off" in core_of(repo).driver.sandbox("main").run(main.head.snapshot, job).text
    )


def test_a_closed_port_and_a_bad_request_are_explained(main):
    assert "cannot reach 127.0.0.1:1" in sh(main, f"{CURL} http://127.0.0.1:1/")
    assert "expected CONNECT" in sh(main, 'curl -sS "$http_proxy/"')

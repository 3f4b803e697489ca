"""Outbound traffic, to servers that the test runs on the host's loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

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
    assert "network is off" in repo._driver.sandbox("main").run(main.head.snapshot, job).text


def test_a_closed_port_and_a_bad_request_are_explained(main):
    assert "cannot reach 127.0.0.1:1" in sh(main, f"{CURL} http://127.0.0.1:1/")
    assert "expected CONNECT" in sh(main, 'curl -sS "$http_proxy/"')

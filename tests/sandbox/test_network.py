"""Programs that know of no proxy, against hosts in network namespaces that each test makes."""

import os
import socket
import ssl
import subprocess
from contextlib import contextmanager

from forkback import Permissions, Repo
from forkback.repo.repo import core_of
from forkback.sandbox.protocol import Job
from tests.support.files import sh
from tests.support.internet import NETFILTER, PUBLIC, PUBLIC_V6, Internet, deny_netlink, forked
from tests.support.programs import needs
from tests.support.servers import start_counter, when_listening

CURL = "curl -fsS --max-time 20"
DIRECT = f"{CURL} --noproxy '*'"


@contextmanager
def online(workspace, network="public"):
    with Internet(workspace.parent) as internet, Repo.open(workspace) as repo:
        yield internet, repo, repo.branch("main", permissions=Permissions(network=network))


def outcome(branch, line):
    done = branch.exec(line)
    return done.output, done.commit.event.connections


def refusal(branch, line):
    done = branch.exec(line)
    assert done.exit_code and not done.commit.event.connections, done
    [notice] = done.notices
    return f"{done.output} {notice.code}: {notice}"


@forked
def test_public_hosts_are_reached_and_logged_by_name(workspace):
    with online(workspace) as (internet, repo, main):
        assert "_proxy=" not in sh(main, "env")
        for host in ("web.test", "other.test", PUBLIC, f"[{PUBLIC_V6}]"):
            assert outcome(main, f"{CURL} 'http://{host}/'") == (host, (f"{host}:80",))
        assert sh(main, f"{CURL} web.test/zeros/20 | wc -c") == f"{20 << 20}\n"
        at_once = f"{CURL} -Z --parallel-immediate -H Connection:close 'web.test/[1-100]'"
        assert sh(main, f"{at_once} 2>/dev/null") == "web.test" * 100

        for host in ("inner.test", "listed.test", "10.9.0.11", "203.0.113.1"):
            text = refusal(main, f": </dev/tcp/{host}/80")
            assert "Connection refused" in text and f"allow -b BRANCH --network {host}:80`" in text
        closed = main.exec(": </dev/tcp/web.test/81")
        assert "Connection refused" in closed.output and not closed.notices
        missing = main.exec("getent hosts missing.test")
        assert (missing.exit_code, missing.notices) == (2, ())

        os.environ["PIP_INDEX_URL"] = "http://inner.test/simple"
        assert sh(repo.fork(main, "with-index"), f"{CURL} inner.test/simple") == "inner.test"

        internet.lookups.clear()
        offline = Job(f"{CURL} web.test || {CURL} {PUBLIC}", network=False)
        assert core_of(repo).driver.sandbox("main").run(main.head.snapshot, offline).exit_code
        assert internet.lookups == []


@forked
def test_a_list_opens_only_its_hosts_and_no_other_name_is_looked_up(workspace):
    allowed = ["web.test:80", "inner.test", "listed.test", "short"]
    with online(workspace, allowed) as (internet, repo, main):
        for host in ("web.test", "inner.test", "listed.test", "short"):
            done = main.exec(f"{CURL} {host}")
            assert (done.output, done.commit.event.connections) == (host, (f"{host}:80",))
            assert done.notices == ()
        internet.lookups.clear()
        assert "look-up of other.test was refused" in refusal(main, f"{CURL} other.test")
        assert "web.test:81 was refused" in refusal(main, f"{CURL} web.test:81")
        assert f"{PUBLIC}:80 was refused" in refusal(main, f"{CURL} {PUBLIC}")
        offline = repo.fork(main, "offline", permissions=Permissions(network="none"))
        assert "has no network" in refusal(offline, f"{CURL} inner.test")
        assert set(internet.lookups) == {"web.test"}


ASK_FOR_A_NAME = """
import socket, sys

def ask(server):
    client = socket.socket(socket.AF_INET6 if ":" in server else socket.AF_INET, socket.SOCK_DGRAM)
    client.settimeout(20)
    client.connect((server, 53))
    for broken in (b"", b"\\xff" * 40):
        client.send(broken)
    client.send(b"id\\1\\0\\0\\1" + bytes(6) + b"\\3WEB\\4test\\0\\0\\1\\0\\1")
    return client

print(*{socket.inet_ntoa(ask(server).recv(512)[-4:]) for server in sys.argv[1:]})
own = socket.socket(type=socket.SOCK_DGRAM)
own.settimeout(20)
own.bind(("127.0.0.1", 53))
ask("127.0.0.1")
print(own.recv(512))
"""


@forked
def test_any_name_server_answers_unless_it_is_the_branchs_own(workspace):
    (workspace / "ask.py").write_text(ASK_FOR_A_NAME)
    with online(workspace) as (_, _, main):
        address = sh(main, "getent ahostsv4 web.test").split()[0]
        lines = main.exec(f"python3 ask.py 127.0.0.1 ::1 {PUBLIC} {PUBLIC_V6}").output.splitlines()
        assert lines[0] == address
        if os.getuid() == 0:  # Nobody else may listen on port 53.
            assert lines[1] == "b''"


@forked
def test_the_loopback_is_the_branchs_own_even_through_the_proxy(workspace):
    serve = "python3 -m http.server -b :: 8000 >/dev/null 2>&1 &"
    with online(workspace, ["public", "127.0.0.1"]) as (_, _, main):
        sh(main, f"{serve} {when_listening(8000)}")
        for host in ("127.0.0.1", "127.0.0.2", "[::1]", "localhost", "app.localhost"):
            for curl in (DIRECT, CURL, f"{CURL} --noproxy ''", f"{CURL} --noproxy '' -p"):
                text, connections = outcome(main, f"{curl} 'http://{host}:8000/README.md'")
                assert "Greeter" in text and connections == (), (curl, host)


@forked
def test_a_step_is_irreversible_if_an_older_connection_sends_in_it(workspace):
    client = "exec 3<>/dev/tcp/web.test/9000 4<>say; echo >said; while read -u 4; do"
    with online(workspace) as (internet, _, main):
        with internet.outside():
            server = socket.create_server((PUBLIC, 9000))
        sh(main, f"mkfifo say said; ({client} echo $REPLY >&3; echo >said; done) & cat said")
        assert main.head.event.connections == ("web.test:9000",)
        peer, _ = server.accept()
        peer.sendall(b"Hearing is no effect.")
        assert main.exec("true").commit.event.effect == "reversible"
        event = main.exec("echo hello >say; cat said").commit.event
        assert (event.effect, event.connections) == ("irreversible", ("web.test:9000",))
        assert peer.recv(100) == b"hello\n"
        assert main.exec("true").commit.event.effect == "reversible"

        assert outcome(main, "echo brief >/dev/tcp/web.test/9000") == ("", ("web.test:9000",))
        assert main.exec("true").commit.event.effect == "reversible"
        assert server.accept()[0].recv(100) == b"brief\n"


REMEMBERS_AN_ADDRESS = """
import socket
address = socket.gethostbyname("web.test")
old = socket.create_connection((address, 80))
while True:
    open("go").read()
    for connection in (old, socket.create_connection((address, 80))):
        try:
            connection.sendall(b"GET / HTTP/1.1\\r\\nHost: reached\\r\\n\\r\\n")
            print(connection.recv(12).decode(), file=open("log", "a"))
        except ConnectionError:
            print("reset", file=open("log", "a"))
    open("done", "w").close()
"""


def test_an_address_outlives_a_live_fork_and_the_daemon_but_a_connection_is_reset(workspace):
    needs("criu")
    (workspace / "client.py").write_text(REMEMBERS_AN_ADDRESS)
    again = ": >log; : >go; cat done log"

    @forked
    def scenario():
        with online(workspace) as (_, repo, main):
            sh(main, "mkfifo go done; python3 client.py & : >go; cat done")
            fork = repo.fork(main, "fork", strict=True)
            assert outcome(fork, again) == ("reset\nHTTP/1.1 200\n", ("web.test:80",))
            assert "reset" not in sh(main, again)
            repo.stop()
            later = repo.fork(main, "later", strict=True)
            assert outcome(later, again) == ("reset\nHTTP/1.1 200\n", ("web.test:80",))

    scenario()


@forked
def test_the_hosts_https_proxy_is_spoken_to_over_tls(workspace, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    make = "openssl req -x509 -nodes -newkey ed25519 -subj /CN=proxy.test"
    make += f" -addext subjectAltName=DNS:proxy.test -keyout {key} -out {certificate}"
    subprocess.run(make.split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    login = "Basic dXNlcjpzZWNyZXQ="
    with online(workspace) as (internet, _, main):
        internet.serve_web(443, tls)
        os.environ["http_proxy"] = os.environ["https_proxy"] = "https://user:secret@proxy.test"
        assert "CERTIFICATE_VERIFY_FAILED" in refusal(main, f"{CURL} far.test")
        assert internet.requests == []

        os.environ["SSL_CERT_FILE"] = str(certificate)
        first_lines = {
            f"{CURL} far.test/a": "GET http://far.test/a",
            f"{CURL} -p far.test/a": "CONNECT far.test:80",
            f"{DIRECT} far.test/a": "GET http://far.test:80/a",
            f"{DIRECT} far.test:8080/a": "CONNECT far.test:8080",
        }
        for line, first in first_lines.items():
            internet.requests.clear()
            assert sh(main, line).startswith("far.test")
            assert internet.requests[0] == (f"{first} HTTP/1.1", login)
        assert sh(main, f"{DIRECT} far.test:8080/zeros/5 | wc -c") == f"{5 << 20}\n"
        declined = refusal(main, f"{DIRECT} other.test:8080")
        assert "proxy-failed" in declined and "403" in declined and "secret" not in declined
        assert "inner.test:80 was refused" in refusal(main, f"{DIRECT} inner.test")

        os.environ["https_proxy"] = "socks5://user:secret@proxy.test"
        assert "not socks5://" in refusal(main, f"{DIRECT} far.test:8080")


@forked
def test_a_kernel_without_nftables_leaves_the_proxy_and_doctor_says_so(workspace, cli):
    with Internet(workspace.parent), Repo.open(workspace) as repo:
        deny_netlink(NETFILTER)
        main = repo.branch("main")
        assert outcome(main, f"{CURL} web.test") == ("web.test", ("web.test:80",))
        assert ": Network is unreachable" in main.exec(f": </dev/tcp/{PUBLIC}/80").output
        start_counter(main)
        assert sh(main, f"{CURL} --noproxy '' 127.0.0.1:8000") == "0"
        assert "nft_tproxy" in cli("doctor", status=None).stdout

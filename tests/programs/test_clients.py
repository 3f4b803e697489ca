"""Real clients that ignore proxy variables reach real servers, before and after a live fork."""

import os
import shlex
import socket
import subprocess
from pathlib import Path

from forkback import Permissions, Repo
from tests.support.files import sh
from tests.support.internet import PRIVATE, Internet, forked
from tests.support.programs import needs
from tests.support.servers import when_listening
from tests.support.waiting import wait_until

SSH = "ssh -F none -i key -o UserKnownHostsFile=known -o StrictHostKeyChecking=accept-new"
SMALL_JVM = "-Xmx32m -XX:+UseSerialGC -XX:TieredStopAtLevel=1"
WEB, OTHER = "web.test:80", "other.test:80"
CLIENTS = {
    # These two stay alive, and Java keeps the address that it first found.
    "node": ("curl -sS localhost:8001", "web.test", WEB),
    "java": ("curl -sS localhost:8002", "other.test", OTHER),
    "go": ("hey -n 1 -c 1 http://web.test/ | grep -o '.200.*responses'", "[200]\t1 responses", WEB),
    "busybox": ("busybox wget -qO- http://other.test/", "other.test", OTHER),
    "own server": (
        "busybox wget -qO- 127.0.0.1:8001; curl -sS 127.0.0.2:8001",
        "web.test" * 2,
        WEB,
    ),
    "psql": ("psql -h inner.test -U app postgres -Atc 'SELECT 6 * 7'", "42", "inner.test:5432"),
    "ssh": (
        f"{SSH} -qp 2222 inner.test 'echo $SSH_CONNECTION' | cut -d' ' -f3",
        PRIVATE,
        "inner.test:2222",
    ),
}
NODE = """
require("http").createServer(async (_, reply) => {
  const get = async () => (await fetch("http://web.test/")).text();
  reply.end(await get().catch(get));  // A fork resets the connection that was kept alive.
}).listen(8001);
"""
JAVA = """
import com.sun.net.httpserver.HttpServer;
import java.net.*;

public class Client {
    public static void main(String[] arguments) throws Exception {
        java.security.Security.setProperty("networkaddress.cache.ttl", "-1");
        var server = HttpServer.create(new InetSocketAddress(8002), 0);
        server.createContext("/", exchange -> {
            var page = URI.create("http://other.test/").toURL().openStream().readAllBytes();
            exchange.sendResponseHeaders(200, page.length);
            exchange.getResponseBody().write(page);
            exchange.close();
        });
        server.start();
    }
}
"""


def start_servers(internet, folder, workspace):
    """PostgreSQL and sshd, on the machine outside."""
    database_user = {"user": 65534} if os.getuid() == 0 else {}
    (data := folder / "data").mkdir(0o700)
    os.chown(data, database_user.get("user", -1), -1)
    initdb = ["initdb", "-D", data, "-U", "app", "--no-sync"]
    subprocess.run(initdb, check=True, capture_output=True, cwd="/", **database_user)
    (data / "pg_hba.conf").write_text("host all all all trust\n")
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", workspace / "key"], check=True)
    internet.replace(
        "/etc/passwd", Path("/etc/passwd").read_text() + "sshd:x:999:999::/:/bin/false\n"
    )
    os.mkdir("/run/sshd")
    sshd = f"sshd -D -f /dev/null -p 2222 -h {workspace}/key -o StrictModes=no -o PidFile=none"
    sshd += f" -o AuthorizedKeysFile={workspace}/key.pub"
    postgres = f"postgres -D {data} -h {PRIVATE} -k '' -F"
    with internet.outside():
        for line, user in ((sshd, {}), (postgres, database_user)):
            server = internet.enter_context(subprocess.Popen(shlex.split(line), cwd="/", **user))
            internet.callback(server.terminate)
    wait_until(lambda: subprocess.run(["pg_isready", "-qh", PRIVATE, "-U", "app"]).returncode == 0)
    wait_until(lambda: socket.socket().connect_ex((PRIVATE, 2222)) == 0)


def test_clients_that_know_of_no_proxy(workspace):
    needs("clients")
    java = Path(needs("java")).with_name("java")
    (servers := workspace / "servers").mkdir()
    (project := workspace / "project").mkdir()
    (project / "client.js").write_text(NODE)
    (project / "Client.java").write_text(JAVA)

    @forked
    def scenario():
        with Internet(servers) as internet, Repo.open(project) as repo:
            start_servers(internet, servers, project)
            main = repo.branch(permissions=Permissions(network=["public", "inner.test"]))
            ready = f"{when_listening(8001)}; {when_listening(8002)}"
            sh(
                main,
                f"node client.js & {java} {SMALL_JVM} Client.java & {ready}",
            )
            check_clients(main)
            check_clients(repo.fork(main, "fork", strict=True))

    scenario()


def check_clients(branch):
    """One step runs them all, as each step here dumps a JVM."""
    done = branch.exec("; ".join(f'echo "$({line})"' for line, _, _ in CLIENTS.values()))
    assert done.output.splitlines() == [output for _, output, _ in CLIENTS.values()], done
    assert set(done.commit.event.connections) == {logged for _, _, logged in CLIENTS.values()}

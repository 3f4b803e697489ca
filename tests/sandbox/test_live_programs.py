"""Real programs are forked twice and reverted, with their memory, and the copies diverge."""

import os
import sys
import zipfile

import pytest

from forkback.repo.repo import writer_of
from forkback.sandbox.protocol import Job
from tests.support.files import sh, write
from tests.support.programs import needs
from tests.support.servers import PYTHON_COUNTER, count, start_counter, when_listening


@pytest.fixture(autouse=True)
def restored_or_nothing(monkeypatch):
    needs("criu")
    monkeypatch.setenv("FORKBACK_STRICT", "1")


def assert_forks_and_reverts(repo, main, add, read):
    """`add` raises a number that lives in a process, and `read` gives it."""
    add(main)
    add(main)
    at_two = main.head
    add(main)
    first, second = repo.fork(at_two, "first"), repo.fork(at_two, "second")
    assert [read(each) for each in (main, first, second)] == [3, 2, 2]
    for branch in (first, second, second, second):
        add(branch)
    assert [read(each) for each in (main, first, second)] == [3, 3, 5]
    main.revert(at_two)
    assert read(main) == 2
    assert read(repo.fork(second, "grandchild")) == 5
    assert not any(commit.event.notices for commit in main.log() + second.log())


def assert_counter_forks_and_reverts(repo, main):
    assert_forks_and_reverts(repo, main, lambda branch: count(branch, "add"), count)


def test_python_http_server(repo, main):
    start_counter(main)
    assert_counter_forks_and_reverts(repo, main)


NODE_SERVER = """
let count = 0
require("http").createServer(async ({ url }, response) => {
  if (url == "/count") return response.end(`${count}`)
  count += url == "/add"
  await WebAssembly.compile(Uint8Array.of(0, 97, 115, 109, 1, 0, 0, 0, 1, 4, 1, 96, 0, 0,
                                          3, 2, 1, 0, 10, 7, 1, 5, 0, 65, count, 26, 11))
  response.end(await (await fetch("http://127.0.0.1:8000/count")).text())
}).listen(8000)
"""


def test_node_server_that_compiles_webassembly_and_uses_fetch(repo, main):
    """V8 guards such code with memory protection keys, on a processor that has them."""
    needs("node")
    main.exec(f'node -e "$SERVER" & {when_listening(8000)}', env={"SERVER": NODE_SERVER})
    assert_counter_forks_and_reverts(repo, main)


VITE_CONFIG = """
let changes = 0
export default {
  server: { host: "127.0.0.1", port: 8000 },
  plugins: [{ name: "count", configureServer(server) {
    server.watcher.on("change", path => { changes += path.endsWith("main.js") })
    server.middlewares.use("/changes", (_, answer) => answer.end(`${changes}`))
  }}],
}
"""


def test_vite_dev_server_whose_watcher_still_fires(repo, workspace):
    page = '<script type="module" src="/src/main.js"></script>'
    write(workspace, {"vite.config.mjs": VITE_CONFIG, "index.html": page, "src/main.js": "0"})
    main = repo.branch("main")
    sh(main, f"node {needs('vite')}/vite/bin/vite.js & {when_listening(8000)}; sleep 0.5")

    def edit(branch):
        new = count(branch, "changes") + 1
        sh(branch, "curl -sS localhost:8000/src/main.js; sleep 0.1")
        served = f"curl -sS localhost:8000/src/main.js | grep -q edit{new}"
        sh(branch, f"echo edit{new} >> src/main.js; timeout 20 sh -c 'until {served}; do :; done'")

    assert_forks_and_reverts(repo, main, edit, lambda branch: count(branch, "changes"))


def test_redis_with_unsaved_keys(repo, main):
    sh(main, f"{needs('redis')} --save '' --daemonize yes; {when_listening(6379)}")

    def ask(branch, command):
        line = f"exec 3<>/dev/tcp/127.0.0.1/6379; echo {command} >&3; head -1 <&3"
        return int(sh(branch, line).strip(":\r\n"))

    assert_forks_and_reverts(repo, main, lambda b: ask(b, "INCR n"), lambda b: ask(b, "INCRBY n 0"))
    assert "dump.rdb" not in sh(main, "ls")


SQLITE_SERVER = """
import sqlite3
from http.server import BaseHTTPRequestHandler, HTTPServer

db = sqlite3.connect("data.db", isolation_level=None)
db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE rows (x); BEGIN IMMEDIATE")

class Rows(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/add":  # Commits the last row, and leaves the new one in a transaction.
            db.executescript("BEGIN IMMEDIATE; INSERT INTO rows VALUES (randomblob(9000))")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"%d" % db.execute("SELECT count(*) FROM rows").fetchone())

HTTPServer(("127.0.0.1", 8000), Rows).serve_forever()
"""


def test_sqlite_in_wal_mode_in_the_middle_of_a_transaction(repo, workspace):
    write(workspace, {"server.py": SQLITE_SERVER})
    main = repo.branch("main")
    sh(main, f"{sys.executable} server.py & {when_listening(8000)}")
    assert_counter_forks_and_reverts(repo, main)
    second = repo.branch("second")
    query = f'{sys.executable} -c \'import os, sqlite3; db = sqlite3.connect("data.db", 0); \
print(*db.execute(os.environ["SQL"]).fetchone())\''
    assert second.exec(query, env={"SQL": "SELECT count(*) FROM rows"}).output == "4\n"
    assert second.exec(query, env={"SQL": "PRAGMA integrity_check"}).output == "ok\n"
    assert "locked" in second.exec(query, env={"SQL": "DELETE FROM rows"}).output


def test_python_repl_with_variables(repo, main):
    with writer_of(main) as writer:
        pid = int(writer.run(Job(f"{sys.executable} -q", detached=True)).output)

    def type_in(branch, text):
        with writer_of(branch) as writer:
            reply = writer.sandbox.write_process(writer.head.snapshot, pid, text.encode() + b"\n")
        sh(branch, "true")
        return reply.decode()

    type_in(main, "n = 0")
    assert_forks_and_reverts(
        repo, main, lambda b: type_in(b, "n += 1"), lambda b: int(type_in(b, "n").split()[1])
    )


def test_daemon_that_double_forks(repo, workspace):
    detach = "import os\nos.fork() and os._exit(0)\nos.setsid()\nos.fork() and os._exit(0)\n"
    write(workspace, {"daemon.py": detach + "os.chdir('/')\n" + PYTHON_COUNTER})
    main = repo.branch("main")
    sh(main, f"python3 daemon.py >/dev/null 2>&1; {when_listening(8000)}")
    assert_counter_forks_and_reverts(repo, main)


def test_two_commands_processes_with_a_connection_a_pipe_and_a_deleted_file(repo, workspace):
    back = """
import socket, tempfile
peer, _ = socket.create_server(("127.0.0.1", 9000)).accept()
tally = tempfile.TemporaryFile(buffering=0)
while path := peer.recv(99):
    tally.write(b"x" * (path == b"/add"))
    peer.send(b"%d" % tally.tell())
"""
    front = """
import socket, time
from http.server import BaseHTTPRequestHandler, HTTPServer
while (back := socket.socket()).connect_ex(("127.0.0.1", 9000)): time.sleep(0.02)
class Front(BaseHTTPRequestHandler):
    def do_GET(self):
        back.send(self.path.encode()); self.send_response(200); self.end_headers()
        self.wfile.write(back.recv(99))
HTTPServer(("127.0.0.1", 8000), Front).serve_forever()
"""
    write(workspace, {"back.py": back, "front.py": front})
    main = repo.branch("main")
    sh(main, "python3 back.py &")
    sh(main, f"python3 front.py 2>&1 | tee -a front.log & {when_listening(8000)}")
    assert_counter_forks_and_reverts(repo, main)


def test_package_installed_at_step_three_is_missing_from_a_fork_of_step_two(repo, main, tmp_path):
    with zipfile.ZipFile(tmp_path / "late-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("late.py", "print('installed')")
        wheel.writestr(
            "late-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: late\nVersion: 1\n"
        )
        wheel.writestr("late-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("late-1.dist-info/RECORD", "")
    python = os.path.realpath(sys.executable)
    start_counter(main)
    step_two = main.head
    options = "--no-index --user --break-system-packages --isolated"
    sh(main, f"{python} -m pip install {options} {tmp_path}/late-1-py3-none-any.whl")
    assert_counter_forks_and_reverts(repo, main)
    early = repo.fork(step_two, "early")
    assert sh(repo.branch("first"), f"{python} -c 'import late'") == "installed\n"
    assert "No module named 'late'" in early.exec(f"{python} -c 'import late'").output
    assert count(early) == 0

"""Kinds of process state that CRIU does not restore unaided. Each must work after a fork."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from forkback import ForkbackError
from forkback.sandbox.linux.checkpoints import pkeys, tracee
from tests.support.files import sh
from tests.support.programs import needs
from tests.support.servers import when_listening

EVALUATOR = """
import ctypes, mmap, os, resource, socket, sys, tempfile
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = libc.shmat.restype = libc.sem_open.restype = ctypes.c_void_p

def map_file(path, flags=mmap.MAP_SHARED):
    "Unlike Python's own mmap, this keeps no descriptor."
    with open(path, "r+b") as file:
        return libc.mmap(None, 8192, 3, flags, file.fileno(), 0)

def text(address):
    return ctypes.string_at(address).decode()

exec(os.environ["SETUP"])
server = socket.create_server(("127.0.0.1", 8000))
while True:
    with server.accept()[0] as client:
        if question := client.recv(4096):
            client.sendall(str(eval(question)).encode())
"""


@pytest.fixture(autouse=True)
def restored_or_nothing(monkeypatch):
    needs("criu")
    monkeypatch.setenv("FORKBACK_STRICT", "1")


@pytest.fixture(params=["home", "/var/tmp", "/tmp", "/dev/shm"])
def place(request, tmp_path, monkeypatch):
    """A new folder on the host. The stores lie beneath this home, as they do by default."""
    monkeypatch.setenv("HOME", str(tmp_path.parent))
    parent = tmp_path.parent if request.param == "home" else request.param
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield folder


def start(branch, setup: str, prefix: str = "") -> None:
    """Start a process that runs `setup`, and then evaluates what `ask` sends it."""
    line = f'{prefix} python3 -c "$EVALUATOR" & {when_listening(8000)}'
    done = branch.exec(line, env={"EVALUATOR": EVALUATOR, "SETUP": setup})
    assert done.exit_code == 0, done.output


def ask(branch, question: str) -> str:
    line = 'exec 3<>/dev/tcp/127.0.0.1/8000; printf %s "$QUESTION" >&3; cat <&3'
    return branch.exec(line, env={"QUESTION": question}).output


def fork_twice(repo, branch):
    """A fork of a fork, since restored state must itself be fit to dump."""
    child = repo.fork(branch, "child")
    sh(child, "true")
    return repo.fork(child, "grandchild")


def test_program_and_mapped_file_outside_the_workspace(place, repo):
    shutil.copy("/bin/sleep", place)
    main = repo.branch("main")
    sh(main, f"mkdir -p {place}; cd {place}; cp -n /bin/sleep .; truncate -s 8192 data")
    sh(main, f"{place}/sleep 600 &")
    start(main, f"at = map_file('{place}/data')")
    fork = fork_twice(repo, main)
    ask(fork, "ctypes.memmove(at, b'new', 3)")
    assert sh(fork, f"head -c 3 {place}/data") == "new"
    assert ask(main, "text(at)") == ""
    assert f"{place}/sleep\x00600" in sh(fork, "cat /proc/[0-9]*/cmdline; true")


def test_listening_unix_socket(place, repo):
    main = repo.branch("main")
    sh(main, f"mkdir -p {place}")
    start(main, f"s = socket.socket(socket.AF_UNIX); s.bind('{place}/s'); s.listen()")
    fork = fork_twice(repo, main)
    client = f"from socket import *; c = socket(AF_UNIX); c.connect('{place}/s'); c.send(b'hi')"
    sh(fork, f'python3 -c "{client}"')
    assert ask(fork, "s.accept()[0].recv(9)") == "b'hi'"


def test_watches_wherever_they_are(place, repo):
    main = repo.branch("main")
    sh(main, f"mkdir -p {place}/a/b; touch {place}/a/b/file")
    setup = f"""
events = libc.inotify_init()
for path in (b'{place}/a/b/file', b'.', b'/', b'/usr/share'):
    libc.inotify_add_watch(events, path, 2)
"""
    start(main, setup)
    fork = fork_twice(repo, main)
    sh(fork, f"echo new >> {place}/a/b/file")
    assert ask(fork, "os.read(events, 16)[:5].hex()") == "0100000002"  # Watch 1 saw a write.


@pytest.mark.parametrize("before", ["CREATE TABLE other (n)", "SELECT 1"], ids=["used", "empty"])
def test_sqlite_connection_can_still_write(repo, main, before):
    connect = "import sqlite3; db = sqlite3.connect('db', isolation_level=None)"
    start(main, f"{connect}; db.execute('{before}')")
    fork = fork_twice(repo, main)
    ask(fork, "db.executescript('CREATE TABLE t (n); INSERT INTO t VALUES (7)')")
    assert ask(fork, "db.execute('SELECT n FROM t').fetchall()") == "[(7,)]"


@pytest.mark.skipif(not tracee.IS_SUPPORTED, reason="calls are injected only on x86-64")
def test_process_that_holds_dev_tty(repo, main):
    setup = """
pid, terminal = os.forkpty()
if not pid:
    own = os.open('/dev/tty', os.O_RDWR)
    os.write(own, b'ready')
    while True:
        os.write(own, b'%d' % os.get_inheritable(own) + os.read(own, 9).upper())
os.read(terminal, 5)
"""
    start(main, setup)
    fork = fork_twice(repo, main)
    reply = "os.write(terminal, b'hi\\n') and b''.join(os.read(terminal, 1) for _ in range(7))"
    assert ask(fork, reply) == r"b'hi\r\n0HI'"


def test_mapped_file_that_was_copied_up_afterwards(repo, workspace):
    shutil.copy("/bin/sleep", workspace)
    main = repo.branch("main")
    sh(main, "./sleep 600 & sleep 0.1; chmod 700 sleep")
    assert "./sleep\x00600" in sh(fork_twice(repo, main), "cat /proc/[0-9]*/cmdline; true")


def test_deleted_file_that_is_mapped_both_shared_and_privately(repo, main):
    sh(main, "echo -n old > data; truncate -s 8192 data")
    setup = """
own = map_file('data', mmap.MAP_PRIVATE); ctypes.memmove(own, b'own', 3)
one, other = map_file('data'), map_file('data')
os.unlink('data')
"""
    start(main, setup)
    fork = fork_twice(repo, main)
    assert ask(fork, "text(one), text(own)") == "('old', 'own')"
    ask(fork, "ctypes.memmove(one, b'new', 3)")
    assert ask(fork, "text(other), text(own)") == "('new', 'own')"


@pytest.mark.parametrize(
    "file",
    ["os.memfd_create('m')", "(kept := tempfile.TemporaryFile(dir='.')).fileno()"],
    ids=["memfd", "temporary"],
)
def test_nameless_file_stays_one_with_its_mapping(repo, main, file):
    start(main, f"file = {file}; os.write(file, b'old'); mapped = mmap.mmap(file, 3)")
    fork = fork_twice(repo, main)
    assert ask(fork, "os.pwrite(file, b'n', 0), mapped[:]") == "(1, b'nld')"


def test_large_shared_memory_keeps_its_pages_and_its_holes(repo, main):
    """The page was written by a child that has ended, so no process has it mapped in."""
    setup = """
shared = mmap.mmap(-1, 1 << 30)
if not os.fork():
    shared[-4:] = b'kept'
    os._exit(0)
os.wait()
"""
    start(main, setup)
    fork = fork_twice(repo, main)
    assert ask(fork, "shared[:2], shared[-4:]") == r"(b'\x00\x00', b'kept')"
    if tracee.IS_SUPPORTED:
        kilobytes = "resource.getrusage(resource.RUSAGE_SELF).ru_maxrss"
        assert all(int(ask(branch, kilobytes)) < 200_000 for branch in (main, fork))


@pytest.mark.skipif(not tracee.IS_SUPPORTED, reason="calls are injected only on x86-64")
def test_stopped_process_keeps_its_pending_signals(repo, main):
    handle = "import signal; seen = []; signal.signal(10, lambda *_: seen.append('USR1'))"
    start(main, handle)
    pid = ask(main, "os.getpid()")
    stopped = f"until grep -q '^State:.T' /proc/{pid}/status; do sleep 0.01; done"
    sh(main, f"kill -STOP {pid}; {stopped}; kill -USR1 {pid}; kill -STOP {pid}")
    for branch in (fork_twice(repo, main), main):
        sh(branch, f"kill -CONT {pid}")
        assert ask(branch, "seen") == "['USR1']"


def test_named_semaphore_stays_one_with_its_name(repo, main):
    start(main, "semaphore = ctypes.c_void_p(libc.sem_open(b'/s', os.O_CREAT, 0o600, 0))")
    fork = fork_twice(repo, main)
    post = "from ctypes import *; c = CDLL(None); c.sem_open.restype = c_void_p; \
c.sem_post(c_void_p(c.sem_open(b'/s', 0)))"
    sh(fork, f'python3 -c "{post}"')
    assert [ask(each, "libc.sem_trywait(semaphore)") for each in (fork, main)] == ["0", "-1"]


def test_system_v_objects_are_shared_with_later_commands(repo, main):
    sh(main, "ipcmk -Q; ipcmk -S 2; ipcrm -m $(ipcmk -M 1 | tr -dc 0-9)")
    start(main, "segment = libc.shmget(7, 99, 0o1600); at = libc.shmat(segment, None, 0)")
    ask(main, "ctypes.memmove(at, b'kept', 4)")
    listing = "ipcs; cat /proc/sys/kernel/shmmax"
    fork = fork_twice(repo, main)
    assert sh(fork, listing) == sh(main, listing)
    assert ask(fork, "text(libc.shmat(segment, None, 0))") == "kept"
    assert fork.exec("echo 9 > /proc/sys/kernel/shm_next_id").exit_code != 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_process_of_another_user_keeps_its_user_and_limits(repo, main):
    limit = "resource.setrlimit(resource.RLIMIT_NOFILE, (123, 456))"
    start(main, limit, prefix="PATH=/usr/bin:/usr/sbin runuser -u nobody --")
    question = "os.getresuid(), os.getgroups(), open('/proc/self/limits').read()"
    assert ask(fork_twice(repo, main), question) == ask(main, question) != ""


@pytest.mark.skipif(not pkeys.are_available(), reason="this processor has no protection keys")
def test_protection_keys_stay_allocated_and_in_force(repo, main):
    setup = """
unused, key = libc.pkey_alloc(0, 1), libc.pkey_alloc(0, 2)
at = ctypes.c_void_p(libc.mmap(None, 8192, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
libc.pkey_mprotect(at, 4096, 3, key)
zero = os.open('/dev/zero', os.O_RDONLY)
"""
    start(main, setup)
    fork = fork_twice(repo, main)
    assert ask(fork, "libc.read(zero, at, 1)") == "-1"
    assert ask(fork, "libc.pkey_set(key, 0), libc.read(zero, at, 1)") == "(0, 1)"
    assert ask(fork, "libc.pkey_mprotect(at, 8192, 3, unused)") == "0"


def freeze_between(branch, enter: str, leave: str) -> None:
    """Take a step that ends between two lines of a process. It then evaluates, as after `start`."""
    setup = f"""
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
sender, receiver = socket.socketpair()
receiver.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
key = libc.pkey_alloc(0, 0)
at = ctypes.c_void_p(libc.mmap(None, 4096, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
ctypes.memmove(at, b'keyed', 5)
libc.pkey_mprotect(at, 4096, 3, key)
{enter}
os.mkdir('entered')
signal.sigwait([signal.SIGCONT])
result = {leave}
"""
    line = 'python3 -c "$EVALUATOR" & until [ -e entered ]; do sleep 0.01; done'
    branch.exec(line, env={"EVALUATOR": EVALUATOR, "SETUP": setup}, timeout=60)


@pytest.mark.parametrize(
    ("enter", "leave", "result"),
    [
        pytest.param("sender.send(b'x')", "receiver.recv(1)", "b'x'", id="unread credentials"),
        pytest.param(
            *("libc.pkey_set(key, 1)", "libc.pkey_set(key, 0) or text(at)", "keyed"),
            id="no right to a key",
            marks=pytest.mark.skipif(not pkeys.are_available(), reason="no protection keys here"),
        ),
    ],
)
def test_process_that_was_frozen_at_a_bad_moment(repo, main, enter, leave, result):
    """Chromium passes through such states whenever it starts or ends a tab."""
    freeze_between(main, enter, leave)
    fork = repo.fork(main.head, "fork")
    sh(fork, when_listening(8000))
    assert ask(fork, "result") == result


def test_memory_is_not_taken_from_a_later_moment_than_the_files(repo, main):
    freeze_between(main, "sender.send(b'x')", "os.mkdir('left'), receiver.recv(1)")
    with pytest.raises(ForkbackError, match="Control messages in queue"):
        repo.fork(main.head, "fork")
    assert sh(main, f"{when_listening(8000)}; ls -d left") == "left\n"


@pytest.mark.skipif(not tracee.IS_SUPPORTED, reason="calls are injected only on x86-64")
class TestProtectionKeysOnAnyProcessor:
    def test_program_starts_with_every_key_taken(self):
        probe = "import ctypes; print(ctypes.CDLL(None).pkey_alloc(0, 0))"
        with subprocess.Popen(
            [sys.executable, "-c", probe], preexec_fn=tracee.stop_after_exec, stdout=subprocess.PIPE
        ) as program:
            pkeys.allocate_all(program.pid)
            assert program.stdout.read() == b"-1\n"

    def test_stopped_process_is_made_to_call_pkey_mprotect(self):
        """The key -1 means no change of key, and every processor accepts it."""
        with subprocess.Popen(["sleep", "600"], preexec_fn=tracee.stop_after_exec) as program:
            pkeys.allocate_all(program.pid)
            try:
                program.send_signal(signal.SIGSTOP)
                os.waitpid(program.pid, os.WUNTRACED)
                maps = Path(f"/proc/{program.pid}/maps")
                start = int(maps.read_text().partition("-")[0], 16)
                assert pkeys.assign(program.pid, [(start, 4096, 3, -1)])
                assert maps.read_text().split()[1] == "rw-p"
                assert not pkeys.assign(program.pid, [(start, 4096, 3, 99)])
            finally:
                program.kill()

    def test_keyed_ranges_are_read_from_smaps(self):
        smaps = (
            b"1000-3000 r--p 00000000 00:00 0\nRss: 4 kB\nProtectionKey:         0\nVmFlags: rd\n"
            b"a000-c000 rwxp 00000000 00:00 0\nRss: 4 kB\nProtectionKey:        10\nVmFlags: rd\n"
        )
        assert list(pkeys.keyed_ranges(smaps)) == [(0xA000, 0x2000, 7, 10)]

"""From format 1 to format 2, beside the first release's real code, which Git's history has."""

import io
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from forkback import Repo
from forkback.errors import BusyError
from forkback.repo.core import Core
from forkback.sandbox.remote.disks import Disks
from forkback.sandbox.remote.fleet import Fleet
from forkback.snapshot.checkpoints import Checkpoints
from forkback.snapshot.scan import scanned_size
from forkback.store.database import Database
from forkback.store.tables import Keys, Variable
from tests.support.files import sh, write
from tests.support.programs import needs

FIRST_RELEASE = "53f9ca3"
ROOT = Path(__file__).parents[2]
TEXT = "".join(f"line {number}\n" for number in range(200_000))


class FirstRelease:
    def __init__(self, source: Path, workspace: Path):
        self._options = {"cwd": workspace, "env": {**os.environ, "PYTHONPATH": str(source)}}

    def start(self, code: str) -> subprocess.Popen:
        opening = "import forkback; repo = forkback.Repo.open(); main = repo.branch('main')"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-c", f"{opening}\n{code}"]
        return subprocess.Popen(command, text=True, **pipes, **self._options)

    def run(self, code: str) -> str:
        """What it printed, and then its errors."""
        return "".join(self.start(code).communicate())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    command = ["git", "-c", "safe.directory=*", "archive", FIRST_RELEASE, "src"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("This checkout lacks the history that holds the first release.")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


@pytest.fixture
def old(source, workspace, forkback_home):
    return FirstRelease(source, workspace)


def test_an_old_daemons_processes_and_unsaved_writes_come_through(old, workspace):
    needs("criu")
    counter = "n=0; while read -r _ < ask; do n=$((n + 1)); echo $n > answer; done"
    ask = "echo > ask; cat answer"
    said = old.run(f"""
print(main.exec('mkfifo ask answer; sh -c \\'{counter}\\' >/dev/null 2>&1 & {ask}').output, end='')
parked = repo.fork(main, 'parked')
print(parked.exec('{ask}').output, end='')
repo.stop(parked)
writing = repo.fork(main, 'writing')
writing.exec('(sleep 0.5; echo late > late; exec sleep 600) >/dev/null 2>&1 &')
import time
while 'sleep 600' not in [each.command for each in repo.ps()]: time.sleep(0.05)
print(main.head.id)
""")
    *answers, head = said.splitlines()
    assert answers == ["1", "2"], said

    with Repo.open(workspace) as repo:
        assert repo.branch("main").head.id == head
        repo.gc(keep_days=0)
        assert sh(repo.branch("writing"), "cat late") == "late\n"
        assert sh(repo.branch("main"), ask) == "2\n"
        assert sh(repo.branch("parked"), ask) == "3\n"
        assert repo.fsck().problems == ()


def test_an_old_portable_daemon_is_retired_too(old, workspace):
    job = "(sleep 0.5; echo late > late; exec sleep 600) >/dev/null 2>&1 &"
    said = old.run(f"""
import time
portable = forkback.Repo.open(driver='portable')
portable.branch('main').exec('{job}')
while 'sleep 600' not in [each.command for each in portable.ps()]: time.sleep(0.05)
""")
    assert said == ""
    with Repo.open(workspace, driver="portable") as repo:
        assert sh(repo.branch("main"), "cat late") == "late\n"
        assert "sleep 600" in [each.command for each in repo.ps()]


def test_an_old_process_holds_off_the_upgrade_and_later_ones_refuse_the_store(old, workspace):
    with old.start("print(flush=True); input(); print(main.exec('echo 1 > f').exit_code)") as chat:
        chat.stdout.readline()
        with pytest.raises(BusyError, match="earlier version of Forkback has it open"):
            Repo.open(workspace)
        assert chat.communicate("\n") == ("0\n", "")
    with Repo.open(workspace) as repo:
        assert sh(repo.branch("main"), "cat f") == "1\n"
        assert "has format 2, and this Forkback reads up to 1" in old.run("repo.gc()")
        assert repo.fsck().problems == ()


def test_an_old_remote_is_read_and_then_upgraded_by_a_push(old, workspace, tmp_path):
    write(workspace, {"large": TEXT})
    remote, other = tmp_path / "remote", tmp_path / "other"
    head = old.run(f"main.exec('touch new'); repo.push('{remote}'); print(main.head.id)").strip()
    other.mkdir()
    with Repo.open(other) as repo:
        repo.pull(remote)
        assert repo.branch("main").head.id == head
        assert "newer format" not in old.run(f"repo.pull('{remote}')")
        sh(repo.branch("main"), "sed -i '1i first' large")
        repo.push(remote)
    for code in (f"repo.pull('{remote}')", f"repo.push('{remote}')"):
        assert "has a newer format. Upgrade Forkback." in old.run(code)
    with Repo.open(workspace) as repo:
        repo.pull(remote)
        assert sh(repo.branch("main"), "head -2 large; wc -l < large") == "first\nline 0\n200001\n"


def test_a_large_file_of_format_1_neither_looks_changed_nor_conflicts(old, workspace):
    write(workspace, {"large": TEXT, "other": TEXT[::-1]})
    assert old.run("repo.fork(main, 'side').exec('sed -i 1d large')") == ""
    with Repo.open(workspace) as repo:
        main = repo.branch("main")
        sh(main, "cp large copy; mv copy large; cp other copy; mv copy other")
        assert repo.diff(main).paths == ()
        assert main.sync().paths == ()
        assert repo.merge("side", main).paths == ("large",)
        assert repo.apply(main).paths == ("large",)
    assert (workspace / "large").read_text() == TEXT.partition("\n")[2]


def test_each_kind_of_record_reaches_its_own_table(old, workspace):
    said = old.run("""
from forkback.runs.record import cancellations
from forkback.sandbox.remote.disks import Disks
from forkback.sandbox.remote.fleet import Fleet
from forkback.snapshot.images import Images
from forkback.snapshot.snapshot import Snapshot
from forkback.repo.workspace import Rewrite
from forkback.trace.database import Notes
import msgspec

store, key = repo._store, bytes.fromhex(main.head.id)
repo.fork(main, 'disks').post('Hello', by='me')
cancellations(repo).update({'café'.encode(): b''})
Images(store).mark_lost(b'key', 'a reason')
Disks(Fleet('modal'), store).set_twin('origin', 'twin')
Notes(store.database, 'modal disks').update({b'twin': b''})
Notes(store.database, 'undone').update({key: b''})
repo._history.add_pulled(main.head, repo._history.body(main.head), 'main')
repo._history.note_revert(main.head, '00' * 32)
store.set_views({b'pulled': Snapshot(disk='a view')})
tree = store.snapshot(main.head.snapshot).workspace
Notes(store.database, 'journal').update({b'rewrite': msgspec.msgpack.encode(Rewrite(tree, tree))})
""")
    assert said == ""
    with closing(Core.open(workspace)) as core:
        store, head = core.store, core.head("main")
        assert [each.text for each in core.inbox("disks").waiting().values()] == ["Hello"]
        assert list(Keys(store.database, "cancellations")) == ["café"]
        assert Checkpoints(store).why_lost(b"key") == "a reason"
        assert Disks(Fleet("modal"), store).twin("origin") == "twin"
        assert store.database.rows("SELECT * FROM vendor_disks") == [("modal", "twin")]
        assert bytes.fromhex(head.id) in core.history.compensated
        assert core.history.is_pulled(head)
        assert core.history.had_sequel(head)
        assert store.snapshot(b"pulled").disk == "a view"
        assert core.workspace.unfinished().after == core.snapshot(head).workspace
        assert Variable(store.database, "latest start", bytes).get() == head.snapshot
        assert scanned_size(store).get() == 4
        assert store.database.faults() == []


KILLS = """
import itertools, os, resource, shutil, signal, sqlite3
import forkback.store.upgrade
from forkback.store.database import Database

def die_before_statement(number):
    connect, left = sqlite3.connect, iter(range(number))
    def count(_):
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
    def watched(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(count)
        return connection
    sqlite3.connect = watched

def die_while_writing(number):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (33_000 + 9_000 * number,) * 2)

for arm in (die_before_statement, die_while_writing):
    for number in itertools.count():
        path = shutil.copy("store/store.sqlite", f"{arm.__name__}-{number}.db")
        if os.fork() == 0:
            arm(number)
            Database(path).close()
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.wait()[1])) == 0:
            break
        assert status in (-signal.SIGKILL, -signal.SIGXFSZ)
"""


def test_an_upgrade_that_is_killed_at_any_point_loses_nothing(tmp_path):
    def reopened(path: Path) -> list[str]:
        with closing(Database(str(path))) as database:
            assert database.faults() == []
        with closing(sqlite3.connect(path)) as connection:
            return list(connection.iterdump())

    shutil.unpack_archive(ROOT / "tests/trials/format-1.tar.xz", tmp_path)
    subprocess.run([sys.executable, "-c", KILLS], cwd=tmp_path, check=True)
    expected = reopened(tmp_path / "store/store.sqlite")
    assert sum(line.startswith('INSERT INTO "commits"') for line in expected) == 24
    for kind in ("die_before_statement", "die_while_writing"):
        killed = list(tmp_path.glob(f"{kind}-*.db"))
        assert len(killed) > 3
        assert [path.name for path in killed if reopened(path) != expected] == []

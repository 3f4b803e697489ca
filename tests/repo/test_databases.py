"""A database moves whole or not at all. Real SQLite is the judge."""

import os
import shlex
import subprocess
import sys

import pytest

from forkback import ConflictError, Repo
from forkback.repo.workspace import Workspace
from tests.repo.test_apply import KILLED_APPLY
from tests.support.files import commit_all, sh, state, write

CLIENT = """
import os, sqlite3, sys
db = sqlite3.connect("dev.db", isolation_level=None)
db.executescript("pragma journal_mode=wal; create table if not exists t(x)")
db.executemany("insert into t values (?)", zip(sys.argv[2:]))
assert db.execute("pragma integrity_check").fetchone() == ("ok",)
print(*(x for x, in db.execute("select x from t")), flush=True)
if sys.argv[1] == "stay":
    sys.stdin.read()
os._exit(0) if sys.argv[1] == "crash" else db.close()
"""


def client(ending, *rows):
    """A command that adds rows and prints them all. After a "crash" they are only in the log."""
    return [sys.executable, "-c", CLIENT, ending, *rows]


def on_host(workspace, *arguments):
    return subprocess.check_output(client(*arguments), cwd=workspace, text=True).split()


def in_branch(branch, *arguments):
    return sh(branch, shlex.join(client(*arguments))).split()


def start(repo, workspace, ignored, ending="close"):
    write(workspace, {".gitignore": ignored})
    on_host(workspace, "close")
    on_host(workspace, ending, "first")
    commit_all(workspace)
    return repo.branch()


def test_rows_in_the_users_ignored_log_conflict_with_the_branchs(repo, workspace):
    main = start(repo, workspace, "dev.db-*")
    on_host(workspace, "crash", "user")
    in_branch(main, "close", "agent")
    before = state(workspace)
    for operation in (lambda: repo.apply(main), lambda: repo.apply(main, all=True), main.sync):
        with pytest.raises(ConflictError, match="moves whole") as raised:
            operation()
        assert raised.value.paths == ("dev.db",)
    assert state(workspace) == before
    assert on_host(workspace, "close") == ["first", "user"]


@pytest.mark.parametrize("users", ["close", "crash"])
@pytest.mark.parametrize("agents", ["close", "crash"])
def test_ignored_side_files_follow_a_tracked_database(repo, workspace, users, agents):
    main = start(repo, workspace, "dev.db-*", users)
    in_branch(main, agents, "agent")
    before = state(workspace)
    repo.apply(main)
    repo.undo()
    assert state(workspace) == before
    repo.redo()
    assert on_host(workspace, "crash", "user") == ["first", "agent", "user"]
    with pytest.raises(ConflictError, match=r"dev\.db"):
        repo.undo()


def test_a_database_that_the_users_app_has_open_is_not_replaced(repo, workspace):
    main = start(repo, workspace, "dev.db-*")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(client("stay"), cwd=workspace, **pipes) as app:
        app.stdout.readline()
        in_branch(main, "crash", "agent")
        with pytest.raises(ConflictError, match=f"pid {app.pid}"):
            repo.apply(main)
    repo.apply(main)
    assert on_host(workspace, "close") == ["first", "agent"]


def test_a_branch_keeps_its_ignored_database_in_a_sync_and_a_merge(repo, workspace):
    main = start(repo, workspace, "dev.db*")
    side, idle = repo.fork(main, "side"), repo.fork(main, "idle")
    in_branch(main, "close", "agent")
    in_branch(side, "crash", "side")
    on_host(workspace, "crash", "user")
    assert repo.merge(side, idle).notices == ()
    assert in_branch(idle, "close") == ["first", "side"]
    for report in (repo.merge(side, main), main.sync()):
        assert report.notices == ("Both sides changed these, and main keeps its own: dev.db.",)
    with pytest.raises(ConflictError, match=r"dev\.db"):
        repo.apply(main, all=True)
    assert in_branch(main, "close") == ["first", "agent"]


APP = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
db.executescript(f"pragma journal_mode={sys.argv[2]}; create table t(x)")
while True:
    query = open("ask").read()
    with open("answer", "w") as answer:
        print(*(x for x, in db.execute(query)), file=answer)
"""


@pytest.mark.parametrize("mode", ["wal", "delete"])
@pytest.mark.parametrize("path", ["dev.db", "/tmp/outside.db"])
def test_a_merge_never_replaces_a_database_that_the_target_has_open(repo, mode, path):
    def ask(branch, query):
        return sh(branch, f"echo {shlex.quote(query)} >ask; cat answer").split()

    main = repo.branch()
    sh(
        main,
        f"mkfifo ask answer; {shlex.join([sys.executable, '-c', APP, path, mode])} &",
    )
    ask(main, "insert into t values ('first')")
    side = repo.fork(main, "side")
    insert = f"import sqlite3; sqlite3.connect('{path}').executescript('insert into t values (2)')"
    sh(side, f"{shlex.join([sys.executable, '-c', insert])}; touch other")
    if path == "dev.db":
        for choice in (None, "theirs"):
            with pytest.raises(ConflictError, match="Stop what has that database open"):
                repo.merge(side, main, on_conflict=choice)
        assert repo.merge(side, main, on_conflict="ours").paths == ("other",)
    else:
        assert [notice.code for notice in repo.merge(side, main).notices] == ["database-in-use"]
    ask(main, "insert into t values ('later')")
    read = f"import sqlite3; print(*sqlite3.connect('{path}').execute('select * from t'))"
    assert sh(main, shlex.join([sys.executable, "-c", read])) == "('first',) ('later',)\n"


def test_a_sync_leaves_out_a_database_that_is_written_while_it_is_read(
    repo, workspace, monkeypatch
):
    main = start(repo, workspace, "dev.db*")
    on_host(workspace, "crash", "user")
    scan = Workspace.scan

    def scan_then_write(self):
        found = scan(self)
        on_host(workspace, "crash", "more")
        return found

    with monkeypatch.context() as patched:
        patched.setattr(Workspace, "scan", scan_then_write)
        assert [notice.code for notice in main.sync().notices] == ["database-in-use"]
    assert main.exec("test -e dev.db-wal").exit_code == 1
    assert main.sync().notices == ()
    assert in_branch(main, "close") == ["first", "user", "more", "more"]


def test_a_kill_between_the_files_of_a_database_is_rolled_back(repo, workspace):
    in_branch(start(repo, workspace, "dev.db-*", "crash"), "close", "agent")
    before, point = state(workspace), 0
    while subprocess.call([sys.executable, "-c", KILLED_APPLY, workspace, str(point)]):
        Repo.open(workspace).close()
        assert state(workspace) == before
        point += 1
    assert point >= 3


def test_a_data_folder_moves_whole_but_texts_with_such_names_do_not(repo, workspace, tmp_path):
    """The folders are imitations, as only the names of their files matter."""
    level = {"level/CURRENT": "1", "level/LOCK": "", "level/1.log": "rows", "level/1.ldb": "rows"}
    write(workspace, {**level, "work": "a", "work-journal": "a"})
    write(tmp_path, {"pg/PG_VERSION": "17", "pg/base/1": "old", "pg/base/2": "old"})
    main = repo.branch()
    side = repo.fork(main, "side")
    sh(main, f"echo main | tee work {tmp_path}/pg/base/1 level/1.log")
    sh(side, f"echo side | tee work-journal {tmp_path}/pg/base/2")
    [notice] = repo.merge(side, main).notices
    assert notice.endswith(f"{tmp_path}/pg.")
    assert sh(main, f"cat work work-journal {tmp_path}/pg/base/*") == "main\nside\nmain\nold"

    write(workspace, {"level/2.ldb": "user"})
    with pytest.raises(ConflictError) as raised:
        repo.apply(main)
    assert raised.value.paths == ("level",)
    os.unlink(workspace / "level/2.ldb")
    server = subprocess.Popen(["cat"], cwd=workspace / "level", stdin=subprocess.PIPE)
    with server, pytest.raises(ConflictError, match=f"pid {server.pid}"):
        repo.apply(main)
    assert repo.apply(main).paths == ("level/1.log", "work", "work-journal")

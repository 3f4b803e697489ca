"""Taking in a workspace, and steps that change a large file."""

import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from hashlib import sha256

from benchmarks import peers
from benchmarks.bench import Bench, disk_use, run, unique
from benchmarks.measure import Row, Series, Stopwatch, Within, expect, sample
from forkback import Repo
from forkback.repo.repo import core_of

_CHANGE_A_ROW = (
    "import sqlite3; database = sqlite3.connect('data.sqlite'); "
    "database.execute('UPDATE rows SET data = randomblob(100000) WHERE rowid = 5'); "
    "database.commit()"
)


def importing(bench: Bench) -> Iterator[Row]:
    """The first import of 10,000 files, against `cp -a`."""
    workspace = bench.workspace(10_000)
    copies, imports = Stopwatch(os.sync), Stopwatch(os.sync)
    for _ in range(bench.count(5)):
        with copies:
            subprocess.run(["cp", "-a", workspace, bench.folder()], check=True)
        with bench.home(), imports, Repo.open(workspace) as repo:
            run(repo.branch(), "true")
    copy = Series(copies.samples, name="`cp -a`")
    yield Row("First import, 10,000 files", Series(imports.samples), copy, Within(2))


def new_branch(bench: Bench) -> Iterator[Row]:
    """A later branch of 10,000 files, against a `stat` of each."""
    workspace = bench.workspace(10_000)
    with bench.repo(workspace) as repo:

        def trial(stopwatch: Stopwatch) -> None:
            with stopwatch:
                run(repo.branch(unique()), "true")

        ours = bench.series(repo, trial, 15)
    yield Row("New branch, 10,000 files", ours, bench.stat_of_each(workspace), Within(3))


def store_size(bench: Bench) -> Iterator[Row]:
    """The store after a first command in a real project with its `.venv`, against the project."""
    if sys.prefix == sys.base_prefix:
        raise peers.UnavailableError("Python is not running in a virtual environment")
    project = bench.folder()
    parts = {name: peers.ROOT / name for name in ("src", "tests", "docs")} | {".venv": sys.prefix}
    parts |= {f".venv-{peer}": peers.python(peer).parents[1] for peer in ("deepagents", "shepherd")}
    for name, source in parts.items():
        shutil.copytree(source, project / name, symlinks=True)
    size = disk_use(project)
    with bench.repo(project) as repo:
        run(repo.branch(), "true")
        repo.stop()  # The daemon's scratch files would come and go while they were counted.
        ours = Series([disk_use(core_of(repo).store.path)])
    shutil.rmtree(project)
    work = f"Store after importing {size / 1e9:.1f} GB with a `.venv`"
    yield Row(work, ours, Series([size], name="the project"), Within(1.5), unit="B")


def large_database(bench: Bench) -> Iterator[Row]:
    """A step that changes one row of a 1 GB SQLite file, against `openssl sha256` of it."""
    if not shutil.which("openssl"):
        raise peers.UnavailableError("openssl was not found")
    megabytes, path = bench.count(1000), bench.folder() / "data.sqlite"
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE rows (data)")
        rows = [[100_000]] * megabytes * 10
        database.executemany("INSERT INTO rows VALUES (randomblob(?))", rows)

    def digest(stopwatch: Stopwatch) -> None:
        with stopwatch:
            subprocess.run(["openssl", "sha256", path], check=True, capture_output=True)

    baseline = Series(sample(digest, 3), name="`openssl sha256`")
    with bench.repo(path.parent) as repo:
        run(main := repo.branch(), "true")

        def step(stopwatch: Stopwatch) -> None:
            before = main.head
            with stopwatch:
                run(main, shlex.join([os.path.realpath(sys.executable), "-Sc", _CHANGE_A_ROW]))
            expect(main.head.snapshot != before.snapshot, True)

        step(first := Stopwatch(os.sync))
        # The kernel copies the file up at each step, and how long that takes varies threefold.
        ours = Series(sample(step, 9, pause=1), first.samples)
        # What was recorded must be the whole file as the branch has it.
        store = core_of(repo).store
        entry = store.trees.find(store.snapshot(main.head.snapshot).workspace, b"data.sqlite")
        recorded = sha256()
        for block in store.objects.blocks(entry.content, entry.size):
            recorded.update(block)
        expect(run(main, "openssl sha256 data.sqlite").split()[-1], recorded.hexdigest())
    path.unlink()
    yield Row(f"One row of a {megabytes:,} MB SQLite file", ours, baseline, Within(1.5))


BENCHMARKS = (importing, new_branch, store_size, large_database)

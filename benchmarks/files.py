"""Forks, reverts and steps where no process is alive."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path
from statistics import median

from benchmarks import peers
from benchmarks.bench import Bench, disk_use, run, unique, write_many_files, write_step
from benchmarks.measure import PAUSE, Better, Row, Series, Stopwatch, Within, expect, p95, sample
from forkback import Branch, Commit, Repo
from forkback.repo.repo import core_of

PACES = {"": PAUSE, ", back to back": 0}


def fork_and_read(repo: Repo, commit: Commit) -> str:
    return run(repo.fork(commit, unique()), "cat step.txt")


def time_fork_of_new_step(branch: Branch, stopwatch: Stopwatch) -> None:
    text = write_step(branch)
    with stopwatch:
        output = fork_and_read(branch.repo, branch.head)
    expect(output, text)


def step_and_fork(bench: Bench) -> Iterator[Row]:
    """A step that writes a file, a fork of it and the first command, against Podman and Docker."""
    work = "Step, fork, first command"
    with bench.repo(bench.workspace(100)) as repo:
        main = repo.branch()

        def trial(stopwatch: Stopwatch) -> None:
            with stopwatch:
                text = write_step(main)
                output = fork_and_read(repo, main.head)
            expect(output, text)

        ours = {pace: bench.series(repo, trial, 60, pause) for pace, pause in PACES.items()}
    for pace, series in ours.items():
        yield Row(work + pace, series, bench.podman, Better(40))
    for pace, series in ours.items():
        yield Row(work + pace, series, bench.docker["cli"], Better(40))
    yield Row(work, ours[""], bench.docker["api"])


def fork_and_revert(bench: Bench) -> Iterator[Row]:
    """Fork and revert with 10,000 files, against shepherd-ai's fork."""
    copy = shutil.copytree(bench.workspace(10_000), bench.folder() / "workspace")
    program = (peers.python("shepherd"), "-m", "benchmarks.peers.shepherd_forks")
    shepherd = Series(peers.isolated(*program, copy, bench.count(5)), name="shepherd-ai fork")
    with bench.repo(bench.workspace(10_000)) as repo:
        main = repo.branch()

        def fork(stopwatch: Stopwatch) -> None:
            time_fork_of_new_step(main, stopwatch)

        def revert(stopwatch: Stopwatch) -> None:
            text, good = write_step(main), main.head
            write_step(main)
            with stopwatch:
                main.revert(good)
                output = run(main, "cat step.txt")
            expect(output, text)

        for work, trial in {"Fork": fork, "Revert": revert}.items():
            for pace, pause in PACES.items():
                ours = bench.series(repo, trial, 40, pause)
                yield Row(f"{work}, 10,000 files{pace}", ours, shepherd, Better(50))


@cache
def _forks_at_step_one(bench: Bench, files: int) -> dict[str, Series]:
    with bench.repo(bench.workspace(files)) as repo:
        start = repo.branch().head
        os.sync()

        def trial(stopwatch: Stopwatch) -> None:
            time_fork_of_new_step(repo.fork(start, unique()), stopwatch)

        return {pace: bench.series(repo, trial, 100, pause) for pace, pause in PACES.items()}


def _against_small(work: str, large: dict[str, Series], small: dict[str, Series]) -> Iterator[Row]:
    for pace in PACES:
        baseline = Series(small[pace].samples, name="100 files, step 1")
        for statistic in (median, p95):
            yield Row(work + pace, large[pace], baseline, Within(2), judged_by=statistic)


def many_files(bench: Bench) -> Iterator[Row]:
    """A fork with 100,000 files, against one with 100."""
    large = _forks_at_step_one(bench, 100_000)
    yield from _against_small("Fork, 100,000 files", large, _forks_at_step_one(bench, 100))


def long_history(bench: Bench) -> Iterator[Row]:
    """Forks at steps 900 to 1,100 of a history that wrote in every step, against step 1."""
    with bench.repo(bench.workspace(100)) as repo:
        main = repo.branch()
        # A new file each time, so that what the steps wrote piles up.
        for step in range(1, 900):
            run(main, f"echo {step} > written-{step}")
        large = {}
        for pace, pause in PACES.items():
            branch = repo.fork(main.head, unique())

            def trial(stopwatch: Stopwatch, branch: Branch = branch) -> None:
                text = unique("written")
                run(branch, f"printf {text} | tee {text} > step.txt")
                with stopwatch:
                    output = fork_and_read(repo, branch.head)
                expect(output, text)

            large[pace] = bench.series(repo, trial, 200, pause)
    yield from _against_small("Fork at steps 900 to 1,100", large, _forks_at_step_one(bench, 100))


def step_after_install(bench: Bench) -> Iterator[Row]:
    """A step after an earlier one wrote 30,000 files, against a step on a fresh branch."""
    with bench.repo(bench.workspace(100)) as repo:
        main = repo.branch()

        def trial(stopwatch: Stopwatch) -> None:
            with stopwatch:
                write_step(main)

        fresh = Series(sample(trial, bench.count(40)), name="fresh branch")
        write_many_files(main)
        yield Row("Step after 30,000 new files", bench.series(repo, trial, 40), fresh, Within(2))


def fork_disk(bench: Bench) -> Iterator[Row]:
    """The disk taken by a fork that ran a command and changed nothing."""
    with bench.repo(bench.workspace(10_000)) as repo:
        main, forks = repo.branch(), 50
        write_step(main)

        def used() -> int:
            # SQLite reuses its log, so only what the log holds is the forks' cost.
            with closing(
                sqlite3.connect(Path(core_of(repo).store.path, "store.sqlite"))
            ) as database:
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            return disk_use(core_of(repo).store.path)

        before = used()
        for _ in range(forks):
            fork_and_read(repo, main.head)
        ours, limit = Series([(used() - before) / forks]), Series([50e3], name="limit")
    yield Row("Disk for an unchanged fork", ours, limit, Within(1), unit="B")


BENCHMARKS = (
    step_and_fork,
    fork_and_revert,
    many_files,
    long_history,
    step_after_install,
    fork_disk,
)

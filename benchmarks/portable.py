"""The portable driver, which scans every file at each step and gives each fork a directory."""

import os
import time
from collections.abc import Iterator

from benchmarks import peers
from benchmarks.bench import Bench, run, unique, write_step
from benchmarks.files import fork_and_read, time_fork_of_new_step
from benchmarks.measure import Row, Series, Stopwatch, Within, expect, sample

_IN_A_ROW = 4


def portable_fork(bench: Bench) -> Iterator[Row]:
    """The portable driver's forks of 10,000 files, against a `stat` of each."""
    workspace = bench.workspace(10_000)
    with bench.repo(workspace, FORKBACK_DRIVER="portable") as repo:
        main = repo.branch()

        def kept(stopwatch: Stopwatch) -> None:
            time_fork_of_new_step(main, stopwatch)

        def in_a_row(stopwatch: Stopwatch) -> None:
            text = write_step(main)
            with stopwatch:
                outputs = {fork_and_read(repo, main.head) for _ in range(_IN_A_ROW)}
            expect(outputs, {text})

        def discarded(stopwatch: Stopwatch) -> None:
            text = write_step(main)
            with stopwatch:
                output = run(fork := repo.fork(main.head, unique()), "cat step.txt")
            expect(output, text)
            write_step(fork)
            repo.discard(fork)

        kept(first := Stopwatch())
        after_wait = Series(sample(kept, bench.count(6), pause=1), first.samples)
        in_a_row(burst := Stopwatch(lambda: time.sleep(1)))
        time.sleep(1)
        reusing = Series(sample(discarded, bench.count(10), pause=0))
        stat = bench.stat_of_each(workspace)
    yield Row("Portable fork after a 1 s wait, 10,000 files", after_wait, stat, Within(4))
    yield Row("Portable forks, each discarded, back to back", reusing, stat, Within(4))
    each = Series([burst.samples[0] / _IN_A_ROW])
    yield Row(f"Portable forks, {_IN_A_ROW} kept in a row, each", each, stat, Within())


def portable_step(bench: Bench) -> Iterator[Row]:
    """The portable driver's step, against a `stat` of each file."""
    uniform, programs = bench.workspace(10_000), bench.folder()
    real = peers.python("deepagents").parents[1]
    (programs / "cc").symlink_to("/usr/bin/false")
    usual, without_compiler = os.environ["PATH"], f"{programs}:{os.environ['PATH']}"
    for work, workspace, path, target in (
        ("Portable step, 10,000 files", uniform, usual, Within(1.3)),
        ("Portable step, a real `.venv`", real, usual, Within(1.3)),
        ("Portable step, 10,000 files, no compiler", uniform, without_compiler, Within()),
    ):
        with bench.repo(workspace, FORKBACK_DRIVER="portable", PATH=path) as repo:
            main = repo.branch()

            def step(stopwatch: Stopwatch, branch=main) -> None:
                with stopwatch:
                    write_step(branch)

            yield Row(
                work, Series(sample(step, bench.count(15))), bench.stat_of_each(workspace), target
            )


BENCHMARKS = (portable_fork, portable_step)

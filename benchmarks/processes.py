"""Forks and steps with a live server, which holds a count in memory."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from glob import glob
from statistics import mean

from benchmarks import peers
from benchmarks.bench import Bench, disk_use, run, unique, write_many_files
from benchmarks.measure import Better, Row, Series, Stopwatch, Within, expect, sample
from benchmarks.programs import counter
from forkback import Branch, Commit, Repo
from forkback.repo.repo import core_of

THINKING = 0.3
"""A rest as short as a model's, in which the capture of a small server finishes."""


def live_repo(bench: Bench, **settings: str) -> AbstractContextManager[Repo]:
    if not shutil.which(os.environ.get("FORKBACK_CRIU") or "criu"):
        raise peers.UnavailableError("CRIU was not found")
    return bench.repo(bench.workspace(100), **settings)


def server(megabytes: int = 20, ballast: str = "") -> str:
    """The line that starts the server. It prints how many bytes a raw checkpoint of it holds."""
    program = shlex.join([os.path.realpath(sys.executable), counter.__file__])
    return f"{program} {megabytes} {ballast}"


def ask(branch: Branch) -> int:
    """One step that changes the server's state. A restarted server would count from 1 again."""
    return int(run(branch, counter.ASK))


def past_commit(branch: Branch) -> tuple[Commit, int]:
    """A commit that the server has since left behind, and the reply a fork of it must give."""
    count, commit = ask(branch), branch.head
    ask(branch)
    return commit, count + 1


def time_fork(repo: Repo, commit: Commit, reply: int, stopwatch: Stopwatch, keep=False) -> None:
    with stopwatch:
        fork = repo.fork(commit, unique())
        answer = ask(fork)
    expect(answer, reply)
    if not keep:
        repo.discard(fork)


def live_fork(bench: Bench) -> Iterator[Row]:
    """A fork of a past commit, to a 20 MB server's first reply, against Docker's files only."""
    for pace, pause in {"": THINKING, ", back to back": 0}.items():
        with live_repo(bench) as repo:
            run(repo.branch(), server())
            commit, reply = past_commit(repo.branch())
            repo.stop()
            # Discarding between forks would be a rest.
            trial = partial(time_fork, repo, commit, reply, keep=not pause)
            ours = bench.series(repo, trial, 20, pause)
        work = f"Live fork of a past commit{pace}"
        yield Row(work, ours, bench.docker["cli"], Better(10), is_headline=not pace)


def capture_and_fork(bench: Bench) -> Iterator[Row]:
    """A step, its capture and a fork, to the first reply, against Podman."""
    with live_repo(bench) as repo:
        main = repo.branch()
        run(main, server())

        def trial(stopwatch: Stopwatch) -> None:
            with stopwatch:
                count = ask(main)
                fork = repo.fork(main.head, unique())
                answer = ask(fork)
            expect(answer, count + 1)
            repo.discard(fork)

        ours = bench.series(repo, trial, 20, THINKING)
    samples = peers.containers("podman", bench.folder(), bench.workspace(100), bench.count(8))
    yield Row("Capture and live fork", ours, Series(samples, name="Podman"), Better(5))


def slow_steps(bench: Bench, capture: bool, start: float) -> list[float]:
    stopwatch = Stopwatch()
    with live_repo(bench, **({} if capture else {"FORKBACK_IMAGE_BUDGET": "0"})) as repo:
        main = repo.branch()
        run(main, server())
        time.sleep(max(0, start - time.monotonic()))
        for step in range(1, bench.count(50) + 1):
            with stopwatch:
                time.sleep(1)
                count = ask(main)
            expect(count, step)
        expect(ask(repo.fork(main.head, unique())), count + 1 if capture else 1)
    return stopwatch.samples


def capture_overhead(bench: Bench) -> Iterator[Row]:
    """50 steps that change the server, a second's thought apart, with capture on against off."""
    bench.workspace(100)
    # Both sides mostly sleep, so they share the minute: one steps while the other thinks.
    start = time.monotonic() + 1
    with ProcessPoolExecutor(2) as sides:
        on, off = sides.map(partial(slow_steps, bench), (True, False), (start, start + 0.5))
    work, baseline = "Step with a 1 s model delay", Series(off, name="capture off")
    yield Row(work, Series(on), baseline, Within(1.03), judged_by=mean, is_headline=True)


def image_disk(bench: Bench) -> Iterator[Row]:
    """The whole store after 100 steps with a 200 MB server, against one raw checkpoint."""
    with live_repo(bench) as repo:
        main, steps = repo.branch(), bench.count(100)
        raw = Series([int(run(main, server(200)))], name="raw checkpoint")
        commits = {ask(main): main.head for _ in range(steps)}
        repo.stop()  # Waits until the last checkpoint is stored.
        used = Series([disk_use(core_of(repo).store.path)])
        # A small store is worth nothing if its checkpoints were thrown away.
        for count in (1, steps // 2, steps):
            expect(ask(repo.fork(commits[count], unique())), count + 1)
    yield Row(f"Disk after {steps} steps, 200 MB server", used, raw, Within(3), "B")


def live_step_after_install(bench: Bench) -> Iterator[Row]:
    """A step with a live server after one that wrote 30,000 files, against none such."""
    with live_repo(bench) as repo:
        main = repo.branch()
        run(main, server())

        def trial(stopwatch: Stopwatch) -> None:
            with stopwatch:
                run(main, f"{counter.ASK} > step.txt")

        def steps() -> list[float]:
            return sample(trial, bench.count(20), THINKING)

        without = Series(steps(), name="without them")
        write_many_files(main)
        yield Row("Live step after 30,000 new files", Series(steps()), without, Within(2))


def compressed_fork(bench: Bench) -> Iterator[Row]:
    """A fork of a commit whose checkpoint is only in the store, compressed."""
    with live_repo(bench) as repo:
        run(repo.branch(), server(ballast="text"))
        commit, reply = past_commit(repo.branch())
        repo.stop()

        def trial(stopwatch: Stopwatch) -> None:
            repo.gc()  # Clears the checkpoints that were ready to restore.
            expect(glob("cache/*/checkpoints/*", root_dir=core_of(repo).store.path), [])
            time_fork(repo, commit, reply, stopwatch)

        yield Row("Live fork from a compressed checkpoint", bench.series(repo, trial, 10))


def large_servers(bench: Bench) -> Iterator[Row]:
    """Forks of a stopped branch with servers of 200 MB and 2 GB."""
    for size, megabytes, count in (("200 MB", 200, 5), ("2 GB", 2000, 1)):
        with live_repo(bench) as repo:
            main = repo.branch()
            reply = int(run(main, f"{server(megabytes)} > /dev/null; {counter.ASK}")) + 1
            repo.stop()
            samples = sample(partial(time_fork, repo, main.head, reply), bench.count(count))
        yield Row(f"Live fork, {size} server", Series(samples))


def many_live_forks(bench: Bench) -> Iterator[Row]:
    """32 live forks of one commit at once, until all have replied."""
    with live_repo(bench) as repo, ThreadPoolExecutor(32) as threads:
        run(repo.branch(), server())
        commit, reply = past_commit(repo.branch())

        def trial(stopwatch: Stopwatch) -> None:
            names = [unique() for _ in range(32)]
            with stopwatch:
                replies = list(threads.map(lambda name: ask(repo.fork(commit, name)), names))
            expect(replies, [reply] * 32)
            for name in names:
                repo.discard(name)

        yield Row("32 live forks at once", Series(sample(trial, bench.count(3), THINKING)))


BENCHMARKS = (
    live_fork,
    capture_and_fork,
    capture_overhead,
    image_disk,
    live_step_after_install,
    compressed_fork,
    large_servers,
    many_live_forks,
)

"""Forks and steps with a live server, which holds a count in memory."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from glob import glob
from statistics import mean

from benchmarks import peers
from benchmarks.bench import Bench, disk_use, run, unique, write_many_files
from benchmarks.measure import PAUSE, Better, Row, Series, Stopwatch, Within, expect, sample
from benchmarks.programs import counter
from forkback import Branch, Commit, Repo

THINKING = 0.3
"""A rest as short as a model's, in which the capture of a small server finishes."""


def live_repo(bench: Bench, **settings: str) -> AbstractContextManager[Repo]:
    if not shutil.which(os.environ.get("FORKBACK_CRIU") or "criu"):
        raise peers.UnavailableError("CRIU was not found")
    return bench.repo(bench.workspace(100), **settings)


def serve(branch: Branch, megabytes: int = 20, ballast: str = "") -> int:
    """Start the server, and say how many bytes a raw image of it holds."""
    program = shlex.join([os.path.realpath(sys.executable), counter.__file__, str(megabytes)])
    return int(run(branch, f"{program} {ballast}"))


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


def fork_times(bench: Bench, main: Branch, count: int, pause: float = PAUSE) -> Series:
    repo, (commit, reply) = main.repo, past_commit(main)
    repo.stop()
    # Discarding between forks would be a rest.
    trial = partial(time_fork, repo, commit, reply, keep=not pause)
    return bench.series(repo, trial, count, pause)


def live_fork(bench: Bench) -> Iterator[Row]:
    """A fork of a past commit, to a 20 MB server's first reply, against Docker's files only."""
    for pace, pause in {"": THINKING, ", back to back": 0}.items():
        with live_repo(bench) as repo:
            serve(repo.branch())
            ours = fork_times(bench, repo.branch(), 20, pause)
        yield Row(f"Live fork of a past commit{pace}", ours, bench.docker["cli"], Better(10))


def capture_and_fork(bench: Bench) -> Iterator[Row]:
    """A step, its capture and a fork, to the first reply, against Podman."""
    with live_repo(bench) as repo:
        main = repo.branch()
        serve(main)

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


def capture_overhead(bench: Bench) -> Iterator[Row]:
    """50 steps that change the server, a second's thought apart, with capture on against off."""

    def steps(name: str, **settings: str) -> Series:
        stopwatch = Stopwatch()
        with live_repo(bench, **settings) as repo:
            main = repo.branch()
            serve(main)
            for step in range(1, bench.count(50) + 1):
                with stopwatch:
                    time.sleep(1)
                    count = ask(main)
                expect(count, step)
            restored = repo.fork(main.head, unique())
            expect(ask(restored), 1 if settings else count + 1)
        return Series(stopwatch.samples, name=name)

    on, off = steps("Forkback"), steps("capture off", FORKBACK_IMAGE_BUDGET="0")
    yield Row("Step with a 1 s model delay", on, off, Within(1.03), judged_by=mean)


def image_disk(bench: Bench) -> Iterator[Row]:
    """The whole store after 100 steps with a 200 MB server, against one raw image."""
    with live_repo(bench) as repo:
        main, steps = repo.branch(), bench.count(100)
        raw = Series([serve(main, 200)], name="one raw image")
        commits = {ask(main): main.head for _ in range(steps)}
        repo.stop()  # Waits until the last image is stored.
        used = Series([disk_use(repo._store.path)])
        # A small store is worth nothing if its images were thrown away.
        for count in (1, steps // 2, steps):
            expect(ask(repo.fork(commits[count], unique())), count + 1)
    yield Row(f"Disk after {steps} steps, 200 MB server", used, raw, Within(3), "B")


def live_step_after_install(bench: Bench) -> Iterator[Row]:
    """A step with a live server after one that wrote 30,000 files, against none such."""
    with live_repo(bench) as repo:
        main = repo.branch()
        serve(main)

        def trial(stopwatch: Stopwatch) -> None:
            with stopwatch:
                run(main, f"{counter.ASK} > step.txt")

        def steps() -> list[float]:
            return sample(trial, bench.count(20), THINKING)

        without = Series(steps(), name="without them")
        write_many_files(main)
        yield Row("Live step after 30,000 new files", Series(steps()), without, Within(2))


def compressed_fork(bench: Bench) -> Iterator[Row]:
    """A fork of a commit whose image is only in the store, compressed."""
    with live_repo(bench) as repo:
        serve(repo.branch(), ballast="text")
        commit, reply = past_commit(repo.branch())
        repo.stop()

        def trial(stopwatch: Stopwatch) -> None:
            repo.gc()  # Clears the images that were ready to restore.
            expect(glob("cache/*/images/*", root_dir=repo._store.path), [])
            time_fork(repo, commit, reply, stopwatch)

        yield Row("Live fork from a compressed image", bench.series(repo, trial, 10))


def large_servers(bench: Bench) -> Iterator[Row]:
    """Forks of a past commit with servers of 200 MB and 2 GB."""
    for size, megabytes, count in (("200 MB", 200, 5), ("2 GB", 2000, 2)):
        with live_repo(bench) as repo:
            serve(repo.branch(), megabytes)
            yield Row(f"Live fork, {size} server", fork_times(bench, repo.branch(), count))


def many_live_forks(bench: Bench) -> Iterator[Row]:
    """32 live forks of one commit at once, until all have replied."""
    with live_repo(bench) as repo, ThreadPoolExecutor(32) as threads:
        serve(repo.branch())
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

"""Forks and steps with a live server, which holds a count in memory."""

import itertools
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
from pathlib import Path
from statistics import mean

from benchmarks import peers
from benchmarks.bench import Bench, disk_use, run, unique, write_many_files
from benchmarks.measure import Better, Row, Series, Stopwatch, Within, expect, sample
from benchmarks.programs import counter
from forkback import Branch, Commit, Repo
from forkback.repo.repo import core_of
from tests.programs.catalog import PROGRAMS, PROGRAMS_IN_HOME, SAMPLES

THINKING = 0.3
"""A rest as short as a model's, in which the capture of a small server finishes."""
MANY = 64


def live_repo(
    bench: Bench, workspace: Path | None = None, **settings: str
) -> AbstractContextManager[Repo]:
    if not shutil.which(os.environ.get("FORKBACK_CRIU") or "criu"):
        raise peers.UnavailableError("CRIU was not found")
    return bench.repo(workspace or bench.workspace(100), **settings)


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
    """Forks of a past commit, to a 20 MB server's first reply, against Podman's files only."""
    with live_repo(bench) as repo:
        run(repo.branch(), server())
        commit, reply = past_commit(repo.branch())
        repo.stop()
        # Discarding between forks would be a rest.
        trial = partial(time_fork, repo, commit, reply, keep=True)
        ours = bench.series(repo, trial, 20, pause=0)
        # Dumps give way to restores for only two seconds, so a long series pays for them too.
        sustained = Series(sample(trial, bench.count(150), pause=0))
    work = "Live fork of a past commit, back to back"
    yield Row(work, ours, bench.podman, Better(12))
    yield Row("Live forks back to back, over 150", sustained, bench.podman, judged_by=mean)


def live_head_fork(bench: Bench) -> Iterator[Row]:
    """A fork of the step that a branch took a second ago, against Podman's files only."""
    with live_repo(bench) as repo:
        main = repo.branch()
        run(main, server())

        def trial(stopwatch: Stopwatch) -> None:
            count = ask(main)
            time.sleep(1)
            time_fork(repo, main.head, count + 1, stopwatch)

        # Nothing is restored ahead until a branch has been forked once.
        trial(first := Stopwatch())
        ours = bench.series(repo, trial, 12, pause=0)
    work = "Live fork of a head after a 1 s model wait"
    yield Row(work, ours, bench.podman, Better(30))
    yield Row("Live fork of a head, with no spare", Series(first.samples), bench.podman)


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
    yield Row(work, Series(on), baseline, Within(1.03), judged_by=mean)


def stack_steps(bench: Bench, capture: bool) -> list[float]:
    home, modules = (peers.ROOT / ".cache" / path for path in ("home", "app/node_modules"))
    if not (home.exists() and modules.exists() and shutil.which("redis-server")):
        raise peers.UnavailableError("it needs the programs that `make test-programs` gets")
    bench.scratch.chmod(0o711)  # PostgreSQL runs as another user than root.
    workspace = shutil.copytree(SAMPLES / "app", bench.scratch / unique("app"))
    shutil.copytree(modules, workspace / "node_modules", symlinks=True)
    path = [*(str(home.resolve() / folder) for folder in PROGRAMS_IN_HOME), os.environ["PATH"]]
    settings = {"PATH": ":".join([*path, "/usr/sbin"])}
    if not capture:
        settings["FORKBACK_IMAGE_BUDGET"] = "0"
    stack = [PROGRAMS[name] for name in ("vite", "postgres", "redis")]
    counts = itertools.count(1)

    def step(branch: Branch) -> None:
        replies = run(branch, "\n".join(program.work for program in stack))
        expect(replies.split(), [str(next(counts))] * len(stack))

    def trial(stopwatch: Stopwatch) -> None:
        with stopwatch:
            time.sleep(1)
            step(main)

    with live_repo(bench, workspace, **settings) as repo:
        run(main := repo.branch(), "\n".join(program.start for program in stack))
        samples = sample(trial, bench.count(10), pause=0)
        if capture:
            step(repo.fork(main.head, unique(), strict=True))
    return samples


def stack_overhead(bench: Bench) -> Iterator[Row]:
    """Steps that change Vite, PostgreSQL and Redis, a second apart, with capture on against off."""
    on, off = (stack_steps(bench, capture) for capture in (True, False))
    work, baseline = "Step beside Vite, PostgreSQL and Redis", Series(off, name="capture off")
    yield Row(work, Series(on), baseline, Within(1.05), judged_by=mean)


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
            repo.stop("main")  # Ends the spare.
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
            stopwatch = Stopwatch(partial(repo.stop, "main"))  # That ends the spare.
            time_fork(repo, main.head, reply, Stopwatch())
            for _ in range(bench.count(count)):
                time_fork(repo, main.head, reply, stopwatch)
        yield Row(f"Live fork, {size} server", Series(stopwatch.samples))


def many_live_forks(bench: Bench) -> Iterator[Row]:
    """64 live forks of one commit at once, until all have replied, against Podman's files only."""
    with live_repo(bench) as repo, ThreadPoolExecutor(MANY) as threads:
        run(repo.branch(), server())
        commit, reply = past_commit(repo.branch())

        def trial(stopwatch: Stopwatch) -> None:
            names = [unique() for _ in range(MANY)]
            with stopwatch:
                replies = list(threads.map(lambda name: ask(repo.fork(commit, name)), names))
            expect(replies, [reply] * MANY)
            for name in names:
                repo.discard(name)

        trial(first := Stopwatch())
        later = Stopwatch(lambda: time.sleep(1))
        for _ in range(bench.count(2)):
            trial(later)
    samples = peers.containers("podman-fork", bench.folder(), bench.workspace(100), 1, MANY)
    work, podman = f"{MANY} live forks, to all first replies", Series(samples, name="Podman")
    yield Row(work, Series(later.samples), podman, Better(12))
    yield Row(f"{MANY} live forks, with no batch before", Series(first.samples), podman)


BENCHMARKS = (
    live_fork,
    live_head_fork,
    stack_overhead,
    capture_and_fork,
    capture_overhead,
    image_disk,
    live_step_after_install,
    compressed_fork,
    large_servers,
    many_live_forks,
)

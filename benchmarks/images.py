"""Branches from a Debian image, beside Podman on the same image."""

import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from benchmarks import peers
from benchmarks.bench import Bench, run, unique, write_step
from benchmarks.files import fork_and_read, time_fork_of_new_step
from benchmarks.measure import Better, Row, Series, Stopwatch, Within, expect, sample
from forkback import Branch, Repo
from forkback.repo.repo import core_of

ATTEMPTS = 64
_ROOT = peers.ROOT / ".cache/debian/root.tar"


@cache
def _image(bench: Bench) -> str:
    if not _ROOT.exists():
        raise peers.UnavailableError("`scripts/get-tools debian` has not built the image")
    subprocess.run(
        ["tar", "-xf", _ROOT, "--exclude=./dev/*", "-C", top := bench.folder()], check=True
    )
    return f"rootfs:{top}"


def _unpacked(bench: Bench, repo: Repo) -> tuple[Branch, str]:
    """A first branch from the image, and the digest that names the image from then on."""
    first = repo.branch(image=_image(bench))
    return first, core_of(repo).snapshot(first.head).base_image.digest


def _podman(bench: Bench, count: int, at_once: int) -> Series:
    samples = peers.containers("podman-image", bench.folder(), _ROOT, bench.count(count), at_once)
    return Series(samples, name="Podman")


def image_branch(bench: Bench) -> Iterator[Row]:
    """A new branch from an unpacked image and its first output, against `run` and `exec`."""
    with bench.repo(bench.folder()) as repo:
        first, image = _unpacked(bench, repo)
        version = run(first, "cat /etc/debian_version")

        def trial(stopwatch: Stopwatch) -> None:
            with stopwatch:
                output = run(repo.branch(unique(), image=image), "cat /etc/debian_version")
            expect(output, version)

        ours = bench.series(repo, trial, 40)
    work = "New branch from an image, first command"
    yield Row(work, ours, _podman(bench, 10, 1), Better(15))


def image_fork(bench: Bench) -> Iterator[Row]:
    """A fork of a branch from an image, against one of a branch from the host."""
    with bench.repo(bench.workspace(100)) as repo:

        def forks_of(branch: Branch) -> Series:
            return bench.series(
                repo, lambda stopwatch: time_fork_of_new_step(branch, stopwatch), 60
            )

        host = Series(forks_of(repo.branch("host")).samples, name="on the host's root")
        ours = forks_of(_unpacked(bench, repo)[0])
    yield Row("Fork, on an image", ours, host, Within(1.5))


def image_attempts(bench: Bench) -> Iterator[Row]:
    """64 attempts at one prepared task until all have their first output, with no batch before."""
    with bench.repo(bench.folder()) as repo:
        _, image = _unpacked(bench, repo)

        def trial(stopwatch: Stopwatch) -> None:
            core_of(repo).driver.shut_down()  # This ends the containers of the batch before.
            text = write_step(task := repo.branch(unique(), image=image))
            with ThreadPoolExecutor(ATTEMPTS) as threads, stopwatch:
                outputs = list(
                    threads.map(fork_and_read, [repo] * ATTEMPTS, [task.head] * ATTEMPTS)
                )
            expect(outputs, [text] * ATTEMPTS)

        ours = Series(sample(trial, bench.count(5)))
    work = f"{ATTEMPTS} attempts on an image, with no batch before"
    yield Row(work, ours, _podman(bench, 1, ATTEMPTS), Better(20))


BENCHMARKS = (image_branch, image_fork, image_attempts)

"""What a branch's network costs. All traffic stays in network namespaces of the benchmark's own."""

import multiprocessing
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, run, write_step
from benchmarks.files import PACES, fork_and_read
from benchmarks.measure import Row, Series, Stopwatch, Within, expect
from forkback import Repo
from tests.support.internet import NETFILTER, Internet, deny_netlink

MEGABYTES = 1000
UNUSED_PROTOCOL = 31


def own_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def time_downloads(bench: Bench) -> tuple[list[float], list[float]]:
    line = f"curl -sSo /dev/null -w '%{{size_download}} %{{time_total}}' web.test/zeros/{MEGABYTES}"

    def seconds(report: str) -> float:
        size, total = report.split()
        expect(int(size), MEGABYTES << 20)
        return float(total)

    with Internet(bench.folder()), bench.repo(bench.workspace(100)) as repo:
        pairs = [
            (seconds(run(repo.branch(), line)), seconds(subprocess.getoutput(line)))
            for _ in range(1 + bench.count(10))
        ]
    return [ours for ours, _ in pairs[1:]], [host for _, host in pairs[1:]]


def bulk_download(bench: Bench) -> Iterator[Row]:
    """curl in a branch against curl on the host, in turns, over a link with no speed limit."""
    with own_process() as process:
        ours, host = process.submit(time_downloads, bench).result()
    work, baseline = f"Download of {MEGABYTES:,} MB", Series(host, name="the host")
    yield Row(work, Series(ours), baseline, Within(2))


def time_forks(workspace: Path, count: int, pause: float) -> list[float]:
    stopwatch = Stopwatch(partial(time.sleep, pause))
    with Repo.open(workspace) as repo:
        main = repo.branch()
        for _ in range(1 + count):
            text = write_step(main)
            with stopwatch:
                output = fork_and_read(repo, main.head)
            expect(output, text)
    return stopwatch.samples[1:]


def fork_with_network(bench: Bench) -> Iterator[Row]:
    """Forks against those on a kernel that seems to lack nftables, in alternating rounds."""
    # Both sides get a seccomp filter, as it has a cost of its own. Each has a store and a daemon.
    sides = {UNUSED_PROTOCOL: bench.workspace(100), NETFILTER: bench.workspace(101)}
    with bench.home(), ExitStack() as stack:
        processes = {denied: stack.enter_context(own_process()) for denied in sides}
        for denied, process in processes.items():
            process.submit(deny_netlink, denied).result()
        for pace, pause in PACES.items():
            samples = {denied: [] for denied in sides}
            for _ in range(bench.count(10)):
                for denied, process in processes.items():
                    samples[denied] += process.submit(time_forks, sides[denied], 10, pause).result()
            baseline = Series(samples[NETFILTER], name="only the proxy")
            ours = Series(samples[UNUSED_PROTOCOL])
            yield Row(f"Fork with its network{pace}", ours, baseline, Within(1.1))


BENCHMARKS = (fork_with_network, bulk_download)

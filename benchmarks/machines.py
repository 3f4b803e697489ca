"""Rollouts on workers with separate stores, through a real Temporal server and a real S3 server."""

import asyncio
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

from benchmarks.bench import Bench, unique
from benchmarks.measure import Better, Row, Series, Stopwatch, expect
from benchmarks.peers import UnavailableError
from forkback import Branch
from forkback.meta import arollouts, rollouts
from forkback.repo.transfer.remote import Remote
from tests.support.services import BUCKET, Machine, s3_server, temporal_server, workers

_MODULE = "benchmarks.programs.waiting_agents"
_SERVED = [f"{_MODULE}:{name}" for name in ("writer", "waiter", "passes")]
_PARALLEL = 4


@contextmanager
def _services(bench: Bench) -> Iterator[str]:
    """Gives Temporal's address."""
    weed, temporal = map(shutil.which, ("weed", "temporal"))
    if not (weed and temporal):
        raise UnavailableError("it needs `weed` and `temporal`, which `make tools` gets")
    foreign = ("AWS_", "TEMPORAL_")
    own = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    with ExitStack() as stack:
        own |= stack.enter_context(s3_server(weed, bench.folder()))
        stack.enter_context(mock.patch.dict(os.environ, own, clear=True, NO_PROXY="127.0.0.1"))
        Remote(f"s3://{BUCKET}/warm", create=True).prepare()  # A new server delays its first write.
        yield stack.enter_context(temporal_server(temporal, bench.folder()))


@contextmanager
def _cluster(
    bench: Bench, address: str, count: int
) -> Iterator[tuple[Branch, dict, list[Machine]]]:
    """A branch, the options of `rollouts` that send its work to new workers, and those."""
    from forkback.integrations.temporal import TemporalExecutor

    queue = unique("queue")
    url = f"s3://{BUCKET}/{queue}"
    flags = (f"--address={address}", f"--queue={queue}", f"--parallel={_PARALLEL}")
    with (
        bench.repo(bench.workspace(100)) as repo,
        workers(bench.folder(), url, *_SERVED, *flags, count=count) as machines,
    ):
        executor = TemporalExecutor(url, *_SERVED, address=address, queue=queue, patience=5)
        yield repo.branch(), {"executor": executor}, machines


def worker_killed(bench: Bench) -> Iterator[Row]:
    """200 rollouts on three workers, one of which is killed midway."""
    from benchmarks.programs.waiting_agents import writer

    total, stopwatch = bench.count(200), Stopwatch()

    async def run(main: Branch, options: dict, machines: list[Machine]):
        once = "test $(wc -l < written) = 1"
        tree = asyncio.create_task(
            arollouts(writer, "Write.", branch=main, k=total, check=once, **options)
        )
        while not tree.done() and sum(m.said.count("Working on") for m in machines) < total / 2:
            await asyncio.sleep(0.05)
        machines[0].process.kill()
        return await tree

    with _services(bench) as address, _cluster(bench, address, 3) as (main, options, machines):
        with stopwatch:
            leaves = asyncio.run(run(main, options, machines)).leaves
        expect(any("try 2" in each.said for each in machines[1:]), True)
        expect([(each.attempt.status, each.value) for each in leaves], [("done", 1)] * total)
        logs = [main.repo.log(name) for name in {each.attempt.branch for each in leaves}]
        told = [[step.type for step in log if step.type in ("user", "note")] for log in logs]
        expect(told, [["note", "user"]] * total)
    work = f"{total} rollouts on 3 workers, one killed: none lost or doubled"
    yield Row(work, Series(stopwatch.samples))


def worker_scaling(bench: Bench) -> Iterator[Row]:
    """Rollouts of a model that only waits, on four workers against one."""
    from benchmarks.programs.waiting_agents import passes, waiter

    total, times = 16 if bench.quick else 48, {}
    with _services(bench) as address:
        for count in (1, 4):
            with _cluster(bench, address, count) as (main, options, _):
                options |= {"branch": main, "check": passes}
                rollouts(waiter, "Warm up.", k=count * _PARALLEL, **options)
                with (stopwatch := Stopwatch()):
                    leaves = rollouts(waiter, "Wait.", k=total, **options).leaves
                expect([each.value for each in leaves], [1] * total)
                times[count] = stopwatch.samples
    one = Series(times[1], name="1 worker")
    yield Row(f"{total} rollouts that wait, on 4 workers", Series(times[4]), one, Better(3))


BENCHMARKS = [worker_killed, worker_scaling]

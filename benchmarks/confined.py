"""One confined command whose writes leave the workspace alone."""

from collections.abc import Iterator

from benchmarks import peers
from benchmarks.bench import Bench, run, unique
from benchmarks.measure import Better, Row, Series, Stopwatch, expect

COMMAND = "echo written > new.txt; cat new.txt"


def confined_command(bench: Bench) -> Iterator[Row]:
    """A fork and a first command that writes, against sandlock's copy-on-write command."""
    workspace = bench.workspace(100)
    program = (peers.python("sandlock"), "-m", "benchmarks.peers.sandlock_run")
    sandlock = Series(peers.measure(*program, workspace, COMMAND, bench.count(40)), name="sandlock")
    with bench.repo(workspace) as repo:
        start = repo.branch().head

        def trial(stopwatch: Stopwatch) -> None:
            with stopwatch:
                output = run(repo.fork(start, unique()), COMMAND)
            expect(output, "written\n")

        ours = bench.series(repo, trial, 40)
    yield Row("Fork and a confined command that writes", ours, sandlock, Better(1))


BENCHMARKS = (confined_command,)

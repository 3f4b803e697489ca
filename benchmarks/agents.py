"""What `wrap` adds to each tool call of the real agents.

Usage, after `scripts/get-tools agents`: scripts/offline python -m benchmarks.agents [AGENT...]
"""

import socket
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.bench import Bench, write_step
from benchmarks.measure import Stopwatch, expect, sample
from tests.agents.model import Model
from tests.agents.programs import AGENTS, environment

CALLS = 40


def call_times(bench: Bench, name: str, *prefix: str) -> list[float]:
    """The seconds from each of the agent's requests to its next. The model answers at once."""
    agent, workspace = AGENTS[name], bench.folder()
    subprocess.run(["git", "init", "-q", workspace], check=True)
    with Model() as model, bench.repo(workspace) as repo:
        model.script(*(agent.shell(f"echo {n} > step.txt") for n in range(CALLS)), "Finished")
        subprocess.run(
            [*prefix, *agent.headless, "Count"],
            cwd=workspace,
            env=environment(agent, bench.folder(), workspace, model.url),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
        )
        model.shutdown()
        if prefix:
            expect([step.type for step in repo.log()].count("wrap_tool"), CALLS)
    return [later.time - earlier.time for earlier, later in pairwise(model.requests)]


def step_times(bench: Bench) -> list[float]:
    with bench.repo(bench.folder()) as repo:

        def step(stopwatch: Stopwatch) -> None:
            with stopwatch:
                write_step(repo.branch())

        return sample(step, CALLS)


def main(names: list[str]) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("The real agents run only offline. Put `scripts/offline` before this command.")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), quick=False)
        step = 1000 * median(step_times(bench))
        print(f"An ordinary step takes {step:.1f} ms. Medians of {CALLS} calls:")
        for name in names or AGENTS:
            alone = 1000 * median(call_times(bench, name))
            wrapped = 1000 * median(call_times(bench, name, "forkback", "wrap", "--"))
            beyond = f"{wrapped - alone - step:.1f} ms beyond the step"
            print(f"{name}: {alone:.1f} ms alone, {wrapped:.1f} ms wrapped, {beyond}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

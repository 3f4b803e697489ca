"""What `wrap` adds to each tool call of the real agents.

Usage, after `scripts/get-tools agents`: scripts/offline python -m benchmarks.agents [AGENT...]
"""

import os
import socket
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median
from unittest import mock

from benchmarks.bench import Bench, write_step
from benchmarks.measure import Stopwatch, expect, sample
from forkback.wrap.adapters import adapter_for
from forkback.wrap.adapters.protocol import Places
from tests.agents.model import Model
from tests.agents.programs import AGENTS, environment, write

CALLS = 40


def with_empty_hooks(command: list[str], home: Path, workspace: Path) -> list[str]:
    """The agent's own cost of running the hooks that `wrap` gives it, if those do nothing."""
    adapter = adapter_for(command, str(workspace))
    places = Places(str(home), str(workspace), os.devnull, withheld=())
    start = adapter.start(places, None, again=False)
    for name, text in start.files.items():
        write(home / name.replace("XDG_CONFIG_HOME", ".config"), text)
    return [*adapter.program, *start.arguments]


def call_times(bench: Bench, name: str, way: str) -> list[float]:
    """The seconds from each of the agent's requests to its next. The model answers at once."""
    agent, home, workspace = AGENTS[name], bench.folder(), bench.folder()
    subprocess.run(["git", "init", "-q", workspace], check=True)
    with (
        Model() as model,
        bench.repo(workspace) as repo,
        mock.patch.dict(os.environ, environment(agent, home, workspace, model.url), clear=True),
    ):
        model.script(*(agent.shell(f"echo {n} > step.txt") for n in range(CALLS)), "Finished")
        command = [*agent.headless, "Count"]
        if way == "with empty hooks":
            command = with_empty_hooks(command, home, workspace)
        elif way == "wrapped":
            command = ["forkback", "wrap", "--", *command]
        subprocess.run(command, cwd=workspace, input=b"", capture_output=True, check=True)
        model.shutdown()
        if way == "wrapped":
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
            for way in ("alone", "with empty hooks", "wrapped"):
                took = 1000 * median(call_times(bench, name, way))
                print(f"{name}, {way}: {took:.1f} ms", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

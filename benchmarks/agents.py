"""What `wrap` adds to each tool call of the real agents.

Usage, after `scripts/get-tools agents`: scripts/offline python -m benchmarks.agents [AGENT...]
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import sub
from pathlib import Path
from statistics import median
from unittest import mock

from benchmarks.bench import Bench, write_step
from benchmarks.measure import PAUSE, Stopwatch, expect, sample
from forkback.wrap.adapters import adapter_for
from forkback.wrap.adapters.protocol import Places
from tests.agents.model import Call, Model
from tests.agents.programs import AGENTS, environment, write
from tests.support.waiting import wait_until

CALLS = 60
WAYS = ("alone", "with empty hooks", "wrapped")


def with_empty_hooks(command: list[str], home: Path, workspace: Path) -> list[str]:
    """The agent's own cost of running the hooks that `wrap` gives it, if those do nothing."""
    adapter = adapter_for(command, str(workspace))
    places = Places(str(home), str(workspace), os.devnull, withheld=())
    start = adapter.start(places, None, again=False)
    for name, text in start.files.items():
        write(home / name.replace("XDG_CONFIG_HOME", ".config"), text)
    return [*adapter.program, *start.arguments]


@contextmanager
def started(bench: Bench, name: str, way: str) -> Iterator[Model]:
    """Run an agent up to its first request, and give the model that it is waiting for."""
    agent, home, workspace = AGENTS[name], bench.folder(), bench.folder()
    subprocess.run(["git", "init", "-q", workspace], check=True)
    with Model() as model, bench.repo(workspace) as repo:
        with mock.patch.dict(
            os.environ, environment(agent, home, workspace, model.url), clear=True
        ):
            command = [*agent.headless, "Count"]
            if way == "with empty hooks":
                command = with_empty_hooks(command, home, workspace)
            elif way == "wrapped":
                command = ["forkback", "wrap", "--", *command]
            quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            process = subprocess.Popen(command, cwd=workspace, **quiet)
        with process:
            try:
                wait_until(lambda: model.requests or process.poll() is not None, 60)
                expect(process.returncode, None)
                yield model
            finally:
                model.script("Finished")
        model.shutdown()
        expect(process.returncode, 0)
        if way == "wrapped":
            expect([step.type for step in repo.log()].count("wrap_tool"), CALLS)


def call_time(model: Model, call: Call) -> float:
    """The seconds from the model's call to the request that holds its result."""
    time.sleep(PAUSE)
    number, began = len(model.requests), time.perf_counter()
    model.script(call)
    wait_until(lambda: len(model.requests) > number)
    return model.requests[number].time - began


def call_times(bench: Bench, name: str) -> dict[str, list[float]]:
    """The ways take turns, so that a slow moment of the machine falls on them alike."""
    times: dict[str, list[float]] = {way: [] for way in WAYS}
    with ExitStack() as stack:
        models = {way: stack.enter_context(started(bench, name, way)) for way in WAYS}
        for number in range(CALLS):
            for way, model in models.items():
                times[way].append(call_time(model, AGENTS[name].shell(f"echo {number} > step.txt")))
    return times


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
            times = call_times(bench, name)
            figures = ", ".join(f"{way} {1000 * median(times[way]):.1f} ms" for way in WAYS)
            added = 1000 * median(map(sub, times["wrapped"], times["with empty hooks"])) - step
            print(f"{name}: {figures}; added to an ordinary step {added:.1f} ms", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

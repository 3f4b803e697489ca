"""The agent's own cost for each step, against deepagents with its SQLite checkpointer."""

import json
import sys
from collections.abc import Iterator
from statistics import mean

from benchmarks import peers
from benchmarks.bench import Bench, disk_use
from benchmarks.measure import Better, Row, Series, Within
from benchmarks.programs.model_server import serving

SIDES = ("Forkback", "deepagents")


def run_agent(bench: Bench, side: str, steps: int, *url: str) -> dict:
    """One run in a process of its own. programs/agent_task.py says what it reports."""
    if side == "Forkback":
        program = (sys.executable, "-m", "benchmarks.programs.forkback_run")
    else:
        program = (peers.python(side), "-m", "benchmarks.peers.deepagents_run")
    with bench.home() as store:
        report = peers.measure(*program, steps, bench.folder(), store, *url)
        return report | {"side": side, "store_size": disk_use(store)}


def step_times(report: dict) -> Series:
    return Series(report["steps"], [report["first"]], report["side"])


def agent_steps(bench: Bench) -> Iterator[Row]:
    """Time, store size and memory over 1,000 stored steps with an instant model."""
    steps = bench.count(1000)
    runs = [run_agent(bench, side, steps) for side in SIDES]
    work = f"Agent step, over {steps:,}"
    yield Row(work, *map(step_times, runs), Better(20), judged_by=mean)
    for figure, target in {"store_size": Better(5), "peak_memory": Within(1)}.items():
        work = f"{figure.replace('_', ' ').capitalize()}, {steps:,} steps"
        yield Row(work, *(Series([run[figure]], name=run["side"]) for run in runs), target, "B")


def long_run(bench: Bench) -> Iterator[Row]:
    """The hundred steps around step 10,000, against those around step 100."""
    last = bench.count(10_000)
    times = run_agent(bench, "Forkback", last + 50)["steps"]
    early = Series(times[50:150], name="step 100")
    yield Row(f"Agent step {last:,}", Series(times[-100:]), early, Within(2))


def provider_steps(bench: Bench) -> Iterator[Row]:
    """1,000 stored steps through the real provider layer and a loopback server."""
    steps, runs = bench.count(1000), []
    for side in SIDES:
        with serving(steps) as server:
            runs.append(step_times(run_agent(bench, side, steps, server.url)))
    yield Row(f"Agent step over HTTP, over {steps:,}", *runs, Better(2), judged_by=mean)


def prompt_size(bench: Bench) -> Iterator[Row]:
    """The default prompt and tool schemas as sent, against theirs with todos and `execute`."""
    sizes = []
    for side in SIDES:
        with serving(0) as server:
            run_agent(bench, side, 0, server.url)
        sent = [server.first_request["messages"], server.first_request["tools"]]
        sizes.append(Series([len(json.dumps(sent, ensure_ascii=False).encode())], name=side))
    yield Row("Default prompt and tool schemas", *sizes, Within(1), "B")


BENCHMARKS = (agent_steps, long_run, provider_steps, prompt_size)

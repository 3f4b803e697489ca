"""Many streaming runs at once on one server, each with a sandbox."""

import asyncio
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import psutil

from benchmarks.bench import Bench
from benchmarks.measure import Row, Series, Within, expect
from benchmarks.peers import ROOT
from benchmarks.programs.talker import TURNS

TOKEN = "a-token-for-the-benchmark"
KINDS = ["start", "status", "user", *["model", "tool"] * TURNS, "model", "status"]


def server_streams(bench: Bench) -> Iterator[Row]:
    """200 runs at once, whose readers hang up midway and resume. Every event is checked."""
    runs = bench.count(200)
    with bench.home(FORKBACK_TOKEN=TOKEN), _serving(bench.workspace(100)) as (url, server):
        idle = server.memory_info().rss
        with _peak_memory(server) as peaks:
            seconds = asyncio.run(_follow_all(url, runs))
    work = f"{runs} streaming runs of {TURNS} commands, no event lost"
    yield Row(work, Series(seconds))
    own, others = Series([peaks["server"]]), Series([peaks["sandboxes"]])
    yield Row(f"Server's peak memory, {runs} runs", own, Series([idle], name="idle"), Within(), "B")
    yield Row(f"Their sandboxes' peak memory, {runs} runs", others, unit="B")


@contextmanager
def _serving(workspace: Path) -> Iterator[tuple[str, psutil.Process]]:
    command = [Path(sys.executable).with_name("forkback"), "serve", "-C", workspace, "--port=0"]
    command.append("benchmarks.programs.talker:agent")
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip(), psutil.Process(server.pid)
        finally:
            server.terminate()


@contextmanager
def _peak_memory(server: psutil.Process) -> Iterator[dict[str, int]]:
    """The server's resident size, and the proportional size of all else in its FORKBACK_HOME."""
    peaks, over = {"server": 0, "sandboxes": 0}, threading.Event()

    def watch() -> None:
        while not over.wait(1):
            peaks["server"] = max(peaks["server"], server.memory_info().rss)
            peaks["sandboxes"] = max(peaks["sandboxes"], sum(map(_share, _sandboxes(server))))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        over.set()
        watcher.join()


def _sandboxes(server: psutil.Process) -> set[psutil.Process]:
    """The daemon, which has left the server's tree, and all beneath it."""
    home, found = server.environ()["FORKBACK_HOME"], set()
    for process in psutil.process_iter(["cmdline"]):
        if process not in found and home in " ".join(process.info["cmdline"] or ()):
            with suppress(psutil.Error):
                found |= {process, *process.children(recursive=True)}
    return found


def _share(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_full_info().pss
    return 0


async def _follow_all(url: str, runs: int) -> list[float]:
    async with httpx2.AsyncClient(
        base_url=url,
        headers={"Authorization": f"Bearer {TOKEN}"},
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        timeout=300,
        trust_env=False,
    ) as http:
        return await asyncio.gather(*(_follow(http, runs, 4 + n % TURNS) for n in range(runs)))


async def _follow(http: httpx2.AsyncClient, runs: int, hang_up_after: int) -> float:
    began = time.perf_counter()
    started = await http.post("/runs", json={"prompt": str(runs)})
    path = f"/runs/{started.raise_for_status().json()['id']}/events"
    seen = await _read(http, path, {}, hang_up_after)
    seen += await _read(http, path, {"Last-Event-ID": seen[-1].id})
    seconds = time.perf_counter() - began
    expect([event.event for event in seen], KINDS)
    results = [event.json()["text"] for event in seen if event.event == "tool"]
    expect(results, [str(turn) for turn in range(TURNS)])
    expect(seen[-1].json()["status"], "done")
    return seconds


async def _read(http: httpx2.AsyncClient, path: str, headers: dict, most: int = 0) -> list:
    """The recorded events. The model's words pass between them."""
    seen = []
    async with http.stream("GET", path, headers=headers) as response:
        async for event in httpx2.EventSource(response.raise_for_status()):
            if event.event != "text":
                seen.append(event)
                if len(seen) == most:
                    break
    return seen


BENCHMARKS = (server_streams,)

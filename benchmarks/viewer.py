"""The trace viewer in headless Chromium, over a long history."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.measure import Row, Series, Within, p95
from benchmarks.peers import UnavailableError

_BRANCHES = 10
# Each frame jumps to another part of the graph, so that none can reuse what was drawn before.
_SCROLL = """async (count) => {
  const graph = document.querySelector("#graph");
  const times = [];
  while (times.length <= count) {
    times.push(await new Promise(requestAnimationFrame));
    graph.scrollTop = graph.scrollHeight * ((times.length * 0.382) % 1);
  }
  return times.slice(1).map((time, index) => (time - times[index]) / 1000);
}"""


def frames(bench: Bench, page, steps: int) -> Series:
    with bench.repo(bench.workspace(100)) as repo:
        branches = [repo.fork(repo.branch("main"), f"try-{n}") for n in range(_BRANCHES)]
        for n in range(steps):
            branches[n % _BRANCHES].note(f"step {n}")
        command = [Path(sys.executable).with_name("forkback"), "ui", "-C", repo.workspace]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        with subprocess.Popen(command, **pipes) as ui:
            try:
                page.goto(ui.stdout.readline().strip())
                page.get_by_text(f"{steps + 1:,} steps ·").wait_for()
                return Series(page.evaluate(_SCROLL, bench.count(200)))
            finally:
                ui.terminate()


def viewer_scroll(bench: Bench) -> Iterator[Row]:
    """Time between frames while the viewer scrolls through 10,000 steps, against 100."""
    if not (chromium := shutil.which("chromium-headless-shell")):
        raise UnavailableError("Chromium was not found; `make tools` gets it on Debian")
    from playwright.sync_api import sync_playwright

    steps = bench.count(10_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        short = Series(frames(bench, page, 100).samples, name="100 steps")
        long = frames(bench, page, steps)
    yield Row(f"Viewer frame, scrolling {steps:,} steps", long, short, Within(2), judged_by=p95)


BENCHMARKS = (viewer_scroll,)

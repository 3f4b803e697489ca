"""Whole `forkback` processes, as a person or a script starts them."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.bench import Bench, run, unique
from benchmarks.measure import Better, Row, Series, Stopwatch, Trial, Within, expect, sample
from benchmarks.programs.agent_task import PROMPT
from benchmarks.programs.model_server import serving

FORKBACK = Path(sys.executable).with_name("forkback")


def time_process(command: list, directory: str | Path, stopwatch: Stopwatch) -> str:
    with stopwatch:
        done = subprocess.run(
            command, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
    expect((done.returncode, done.stderr), (0, done.stderr))
    return done.stdout


def _trials(bench: Bench) -> dict[str, Trial]:
    return {
        words: partial(time_process, [FORKBACK, *words.split()], bench.workspace(100))
        for words in ("exec -- true", "log")
    }


def _python(bench: Bench) -> Series:
    python = partial(time_process, [sys.executable, "-c", "pass"], bench.workspace(100))
    return Series(sample(python, bench.count(20)), name="`python -c pass`")


def command_line(bench: Bench) -> Iterator[Row]:
    """`exec -- true` and `log`, against `python -c pass`."""
    with bench.repo(bench.workspace(100)) as repo:
        run(repo.branch(), "true")
        for words, trial in _trials(bench).items():
            work, ours = f"`forkback {words}`", bench.series(repo, trial, 20)
            yield Row(work, ours, _python(bench), Within(4), is_headline=words != "log")


def command_line_later(bench: Bench) -> Iterator[Row]:
    """The same, a minute after the last command."""
    trials, wait = _trials(bench), bench.count(60)
    later = {words: Stopwatch() for words in trials}
    with bench.home():
        trials["exec -- true"](Stopwatch())
        for _ in range(3):
            time.sleep(wait)
            for words in reversed(trials):  # `log` comes first, as it does not wake the daemon.
                trials[words](later[words])
    for words, stopwatch in later.items():
        work = f"`forkback {words}`, {wait} s after the last"
        yield Row(work, Series(stopwatch.samples), _python(bench), Within(4))


def one_turn(bench: Bench) -> Iterator[Row]:
    """`forkback run` for one turn with a loopback model, with nothing warm, against deepagents."""
    deepagents = [peers.python("deepagents"), "-m", "benchmarks.peers.deepagents_run", "0"]
    ours, theirs = Stopwatch(), Stopwatch()
    workspace = bench.workspace(100)
    with serving(0) as server, bench.home(OPENAI_BASE_URL=server.url, OPENAI_API_KEY="unused"):
        for _ in range(1 + bench.count(5)):
            command = [FORKBACK, "run", "-b", unique(), "-m", "openai-chat:instant", PROMPT]
            expect(time_process(command, workspace, ours), "done\n")
            time_process([FORKBACK, "stop"], workspace, Stopwatch())
            with serving(0) as other:
                command = [*deepagents, workspace, bench.folder(), other.url]
                time_process(command, peers.ROOT, theirs)
    baseline = Series(theirs.samples[1:], name="deepagents")
    work = "`forkback run`, one turn, cold"
    yield Row(work, Series(ours.samples[1:]), baseline, Better(1.4), is_headline=True)


BENCHMARKS = (command_line, command_line_later, one_turn)

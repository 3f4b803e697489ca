"""Whole `forkback` processes, as a person or a script starts them.

A cold sample follows `forkback stop`, so it finds neither a daemon nor a standby.
"""

import os
import pty
import select
import subprocess
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks import peers
from benchmarks.bench import Bench, unique
from benchmarks.measure import PAUSE, Better, Row, Series, Stopwatch, Trial, Within, expect, sample
from benchmarks.programs.agent_task import PROMPT
from benchmarks.programs.model_server import serving

FORKBACK = Path(sys.executable).with_name("forkback")
MODEL = "openai-chat:instant"
LOADING_SECONDS = 4
"""A person's pause after the first command, in which a standby loads."""
SHORT_COMMANDS = ("exec -- true", "log")


def time_process(command: list, directory: str | Path, stopwatch: Stopwatch) -> str:
    with stopwatch:
        done = subprocess.run(
            command, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
    expect((done.returncode, done.stderr), (0, done.stderr))
    return done.stdout


def _command(bench: Bench, words: str, stopwatch: Stopwatch) -> str:
    return time_process([FORKBACK, *words.split()], bench.workspace(100), stopwatch)


def _stop(bench: Bench) -> None:
    _command(bench, "stop", Stopwatch())


def _run(bench: Bench, stopwatch: Stopwatch) -> None:
    command = [FORKBACK, "run", "-b", unique(), "-m", MODEL, PROMPT]
    expect(time_process(command, bench.workspace(100), stopwatch), "done\n")


@contextmanager
def _with_model(bench: Bench) -> Iterator[None]:
    with serving(0) as server, bench.home(OPENAI_BASE_URL=server.url, OPENAI_API_KEY="unused"):
        try:
            yield
        finally:
            _stop(bench)


@contextmanager
def _after(bench: Bench, first: Trial) -> Iterator[None]:
    with _with_model(bench):
        first(Stopwatch())
        time.sleep(LOADING_SECONDS)
        yield


def _cold(bench: Bench, trial: Trial) -> list[float]:
    stopwatch = Stopwatch(partial(_stop, bench))
    for _ in range(bench.count(3)):
        trial(stopwatch)
    return stopwatch.samples


def _against_python(bench: Bench, warm: dict[str, list[float]], when: str) -> Iterator[Row]:
    python = partial(time_process, [sys.executable, "-c", "pass"], bench.workspace(100))
    baseline = Series(sample(python, bench.count(20)), name="`python -c pass`")
    for words, samples in warm.items():
        ours = Series(samples, _cold(bench, partial(_command, bench, words)))
        yield Row(f"`forkback {words}`{when}", ours, baseline, Within(4))


def command_line(bench: Bench) -> Iterator[Row]:
    """`exec -- true` and `log`, against `python -c pass`."""
    with _after(bench, partial(_command, bench, "exec -- true")):
        warm = {
            words: sample(partial(_command, bench, words), bench.count(20))
            for words in SHORT_COMMANDS
        }
        yield from _against_python(bench, warm, "")


def command_line_later(bench: Bench) -> Iterator[Row]:
    """The same, a minute after the last command. Each sample has a home, and all wait at once."""
    later, wait = {words: Stopwatch() for words in SHORT_COMMANDS}, bench.count(60)
    with ExitStack() as stack:
        homes = []
        for words in SHORT_COMMANDS * bench.count(7):
            homes.append((stack.enter_context(bench.home()), words))
            stack.callback(_stop, bench)
            _command(bench, "exec -- true", Stopwatch())
        time.sleep(wait)
        for home, words in homes:
            with mock.patch.dict(os.environ, FORKBACK_HOME=str(home)):
                _command(bench, words, later[words])
            time.sleep(PAUSE)
        warm = {words: stopwatch.samples for words, stopwatch in later.items()}
        yield from _against_python(bench, warm, f", {wait} s after the last")


def one_turn(bench: Bench) -> Iterator[Row]:
    """`forkback run` for one turn with a loopback model, with nothing warm, against deepagents."""
    deepagents = [peers.python("deepagents"), "-m", "benchmarks.peers.deepagents_run", "0"]
    ours, theirs = Stopwatch(), Stopwatch()
    with _with_model(bench):
        for _ in range(1 + bench.count(5)):
            _run(bench, ours)
            _stop(bench)
            with serving(0) as other:
                command = [*deepagents, bench.workspace(100), bench.folder(), other.url]
                time_process(command, peers.ROOT, theirs)
    baseline = Series(theirs.samples[1:], name="deepagents")
    work = "`forkback run`, one turn, cold"
    yield Row(work, Series(ours.samples[1:]), baseline, Better(1.4))


def next_turn(bench: Bench) -> Iterator[Row]:
    """The same after an earlier run, once the daemon has come to rest, against Codex."""
    baseline, trial = bench.codex, partial(_run, bench)
    with _after(bench, trial):
        warm = Stopwatch(partial(time.sleep, bench.count(12)))
        for _ in range(3):
            trial(warm)
        ours = Series(warm.samples, _cold(bench, trial))
    work = "`forkback run`, one turn, after an earlier one"
    yield Row(work, ours, baseline, Within(2))


def chat_start(bench: Bench) -> Iterator[Row]:
    """The chat until it shows a key that is typed, against Codex's one turn."""
    baseline = bench.codex
    with _with_model(bench), _Terminal(bench.workspace(100)) as terminal:
        terminal.time_chat(Stopwatch())
        time.sleep(LOADING_SECONDS)
        warm = sample(terminal.time_chat, bench.count(5))
        ours = Series(warm, _cold(bench, terminal.time_chat))
    yield Row("The chat, until it takes typing", ours, baseline, Within(2))


class _Terminal:
    """A shell on a terminal of its own, which opens the chat for each line that it is given."""

    def __init__(self, workspace: Path) -> None:
        self._keys, self._screen = pty.openpty()
        termios.tcsetwinsize(self._screen, (40, 110))
        loop = 'while read -r line; do "$0"; echo "status $?"; done'
        self._shell = subprocess.Popen(
            ["setsid", "--ctty", "sh", "-c", loop, FORKBACK],
            cwd=workspace,
            env=os.environ | {"TERM": "xterm-256color"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._screen),
        )

    def __enter__(self) -> "_Terminal":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._screen)
        os.close(self._keys)
        self._shell.wait()

    def time_chat(self, stopwatch: Stopwatch) -> None:
        with stopwatch:
            # The chat asks for bracketed paste once the terminal itself has stopped echoing.
            self._type(b"\n", until=b"\x1b[?2004h")
            self._type(b"~", until=b"~")
        time.sleep(0.2)
        self._type(b"\x7f\x04", until=b"status 0")

    def _type(self, keys: bytes, until: bytes) -> None:
        os.write(self._keys, keys)
        shown = b""
        while until not in shown:
            if not select.select([self._keys], [], [], 30)[0]:
                raise TimeoutError(f"{until!r} is not in {shown!r}")
            shown += (more := os.read(self._keys, 1 << 16))
            if b"\x1b[6n" in more:  # It asks where the cursor is.
                os.write(self._keys, b"\x1b[3;1R")


BENCHMARKS = (command_line, command_line_later, one_turn, next_turn, chat_start)

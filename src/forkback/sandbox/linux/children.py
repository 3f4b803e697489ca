"""What init needs in order to fork a child and make it run a program."""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

Program = tuple[Sequence[str | bytes], dict[str, str]]
"""Its arguments and its environment."""

_SIGNALS_PYTHON_SETS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD)


@contextmanager
def until_exec() -> Iterator[None]:
    """Keep a forked child that fails from going on as a second init."""
    try:
        yield
    finally:
        os._exit(127)


@contextmanager
def waiting_for_children() -> Iterator[None]:
    """Make `wait` work. At all other times, init has the kernel reap its children."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)


def execute(program: Program) -> NoReturn:
    argv, env = program
    for number in _SIGNALS_PYTHON_SETS:
        signal.signal(number, signal.SIG_DFL)
    os.execve(argv[0], [*argv], env)

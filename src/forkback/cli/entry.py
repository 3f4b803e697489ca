"""Running the command line in this process, with no time lost at its start or its end.

`execute`, `opening` and `terminal` are all that a plain `forkback exec` loads, so they must not
import click.
"""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from threading import Timer

_START_UP_SECONDS = 5.0
_UNFLUSHED = 120
"""Python's own exit status for output that could not be written."""


def run_command() -> None:
    """The garbage collector is off at first. It comes back if the command lasts.

    Scripts call `exec` in loops, and without a standby, click would be a third of each call's
    time. So its plain forms are read here.
    """
    if sys.stdout is None:  # The caller closed it, as with `>&-`.
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (it stays open until the exit)
    started = Timer(_START_UP_SECONDS, gc.enable)
    started.daemon = True
    started.start()
    try:
        match sys.argv[1:]:
            case ["exec", "--", *command] if command:
                _exec("main", command)
            case ["exec", "-b", name, "--", *command] if command:
                _exec(name, command)
            case _:
                from forkback.cli.group import commands

                commands()
    finally:
        gc.freeze()  # This skips the collections that Python runs at exit.


class QuickExit:
    """Ends the process once its threads and exit handlers are done, without freeing its memory.

    Make it before libraries are imported, so that their exit handlers run first.
    """

    def __init__(self) -> None:
        self._status: int | None = None
        self._at_exit: Callable[[int], object] = lambda _: None
        atexit.register(self._exit)

    def run(self, at_exit: Callable[[int], object]) -> None:
        """Run the command. `at_exit` gets its status, unless a signal ends it."""
        self._at_exit = at_exit
        try:
            run_command()
        except SystemExit as end:
            self._status = end.code & 0xFF if isinstance(end.code, int) else int(bool(end.code))
            raise
        except Exception:
            self._status = 1
            raise
        self._status = 0

    def _exit(self) -> None:
        if (status := self._status) is None:
            return
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except (OSError, ValueError):
                status = status or _UNFLUSHED
        self._at_exit(status)
        os._exit(status)


def _exec(name: str, command: list[str]) -> None:
    _import_msgspec_alone()
    from forkback.cli.execute import execute

    sys.exit(execute(None, name, command))


def _import_msgspec_alone() -> None:
    """Keep msgspec from loading typing_extensions, which it can do without and which is slow."""
    if "typing_extensions" not in sys.modules:
        sys.modules["typing_extensions"] = None  # type: ignore[assignment]
        import msgspec  # noqa: F401

        del sys.modules["typing_extensions"]

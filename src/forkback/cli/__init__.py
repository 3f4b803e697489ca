"""The `forkback` command.

`execute`, `opening` and `terminal` are all that a plain `forkback exec` loads, so they must not
import click.
"""

import atexit
import gc
import os
import sys

_START_UP_SECONDS = 5.0


def main() -> None:
    """Scripts call `exec` in loops, and loading click would be a third of each call's time.

    So its plain forms are read here, and all else goes to click.
    """
    match sys.argv[1:]:
        case ["exec", "--", *command] if command:
            _exec("main", command)
        case ["exec", "-b", name, "--", *command] if command:
            _exec(name, command)
        case _:
            _other_command()


def _other_command() -> None:
    """Importing a provider's library makes many objects, and collecting among them frees little."""
    gc.disable()
    from threading import Timer

    from forkback.cli.group import commands

    started = Timer(_START_UP_SECONDS, gc.enable)
    started.daemon = True
    started.start()
    try:
        commands()
    finally:
        gc.freeze()  # This skips the collections that Python runs at exit.


def _exec(name: str, command: list[str]) -> None:
    gc.disable()  # The process is short, and has nothing to gain from looking for cycles.
    status = None

    @atexit.register
    def skip_teardown() -> None:
        """It runs after any handler that a driver adds. All that is left then is to free memory."""
        if status is not None:
            os._exit(status)

    _import_msgspec_alone()
    from forkback.cli.execute import execute

    status = execute(None, name, command)
    sys.exit(status)


def _import_msgspec_alone() -> None:
    """Keep msgspec from loading typing_extensions, which it can do without and which is slow."""
    if "typing_extensions" not in sys.modules:
        sys.modules["typing_extensions"] = None  # type: ignore[assignment]
        import msgspec  # noqa: F401

        del sys.modules["typing_extensions"]

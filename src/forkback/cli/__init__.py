"""The `forkback` command."""

import gc
import sys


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
            from forkback.cli.group import commands

            commands()


def _exec(name: str, command: list[str]) -> None:
    gc.disable()  # The process is short, and has nothing to gain from looking for cycles.
    from forkback.cli.execute import execute

    status = execute(None, name, command)
    gc.freeze()  # Nor on its way out.
    sys.exit(status)

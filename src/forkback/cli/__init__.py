"""The `forkback` command.

Little is imported here, as a standby process that has everything loaded may run the command.
"""

import gc

from forkback.cli.standby.caller import hand_over, standby_kind


def main() -> None:
    gc.disable()  # Imports make many objects, and collecting among them frees little.
    kind = standby_kind()
    missing = kind and hand_over(kind)
    from forkback.cli.entry import QuickExit, run_command
    from forkback.cli.standby.control import start_standby, time_to_keep

    if not kind:
        run_command()
    elif missing and time_to_keep():
        QuickExit().run(at_exit=lambda _: start_standby(missing))
    else:
        QuickExit().run(at_exit=lambda _: None)

"""A process that ends the machines which its parent leaves behind, even after `kill -9`.

It reads `+id` and `-id` lines until the pipe closes. An `atexit` handler would not do: it misses
signals, and Daytona's SDK refuses requests from one.
"""

import sys
import time
from contextlib import suppress

from forkback.sandbox.remote.vendor import connect

_PAUSES = (0, 5, 30)


def main(name: str) -> None:
    left: set[str] = set()
    for line in sys.stdin:
        (left.add if line.startswith("+") else left.discard)(line[1:].strip())
    for pause in _PAUSES:
        time.sleep(pause if left else 0)
        for machine_id in list(left):
            with suppress(Exception):
                connect(name).end(machine_id)
                left.remove(machine_id)


if __name__ == "__main__":
    main(sys.argv[1])

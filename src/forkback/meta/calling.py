"""What the entry points share: their limits, and their checks of arguments."""

import math

from forkback import Branch
from forkback.errors import UsageError

MAX_ATTEMPTS = 4096
PARALLEL = 64


def validate_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise UsageError(f"{name} must be a whole number from 1, not {value!r:.80}.")


def validate_seconds(name: str, value: object) -> None:
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        raise UsageError(f"{name} is a number of seconds above 0, not {value!r:.80}.")


def validate_callback(name: str, value: object) -> None:
    if not (value is None or callable(value)):
        raise UsageError(f"{name}= takes a function, not {value!r:.80}.")


def validate_branch(branch: object) -> None:
    if not isinstance(branch, Branch):
        raise UsageError(f"Pass a Branch, such as repo.branch(), not {branch!r:.80}.")

"""Scoring a commit in a throwaway fork, so that the check changes nothing that is kept."""

import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple, SupportsFloat

from forkback import Branch, Commit, Repo
from forkback.errors import UsageError
from forkback.meta.calling import validate_seconds
from forkback.meta.forks import throwaway
from forkback.meta.ports import crowding
from forkback.notices import Notice, Notices
from forkback.threads import call, in_thread

Check = str | Callable[[Branch], float | Awaitable[float]]
"""A shell line, which scores 1 if it exits with 0 and else 0, or a function of the fork."""

TIMEOUT = 600.0
PASS = 1.0
"""The least score that counts as passing."""
_OUTPUT_KEPT = 2000


class Score(NamedTuple):
    value: float
    output: str = ""
    """The end of what a command printed."""
    notices: Notices = ()


def validate_check(check: object, timeout: object) -> None:
    if not (callable(check) or (isinstance(check, str) and check.strip())):
        raise UsageError(f"A check is a shell line or a function of a branch, not {check!r:.80}.")
    validate_seconds("A check's timeout", timeout)


async def score(repo: Repo, commit: Commit, check: Check, timeout: float) -> Score:
    async with throwaway(repo, commit) as fork:
        crowded = await crowding(fork)
        got = await _run(check, fork, timeout)
        crowded = crowded or await crowding(fork)
        return got._replace(notices=fork.notices + got.notices + crowded)


async def _run(check: Check, fork: Branch, timeout: float) -> Score:
    if isinstance(check, str):
        done = await in_thread(lambda: fork.exec(check, timeout=timeout), on_cancel=fork.interrupt)
        notices = done.notices
        if done.timed_out:
            notices += (Notice("timed-out", f"The check timed out after {timeout:g} s."),)
        return Score(float(done.exit_code == 0), done.output[-_OUTPUT_KEPT:], notices)
    value = await call(check, fork, on_cancel=fork.interrupt)
    if not (isinstance(value, SupportsFloat) and math.isfinite(value)):
        raise UsageError(f"The check gave {value!r:.80}. Return True, False or a number.")
    return Score(float(value))

"""Bisect: find the step that broke a check, in log n throwaway forks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

from forkback import Branch, Commit
from forkback.errors import ForkbackError, UsageError
from forkback.meta.calling import validate_branch, validate_callback
from forkback.meta.checks import PASS, TIMEOUT, Check, Score, score, validate_check
from forkback.meta.forks import parked_fork, side_name
from forkback.notices import Notices
from forkback.repo.repo import Revision
from forkback.threads import blocking, to_the_end

_EVEN_TRIES = 16


@dataclass(frozen=True)
class Bisection:
    bad: Commit
    """The step that broke the check."""
    good: Commit
    """The step before it."""
    output: str
    """The end of what a command printed at `bad`."""
    probes: dict[Commit, bool]
    """Whether each step that was tried passed."""
    record: Branch
    """A new branch at `bad`, whose head is a note of the search."""
    notices: Notices


@blocking
async def bisect(
    branch: Branch,
    check: Check,
    *,
    good: Revision | None = None,
    check_timeout: float = TIMEOUT,
    on_probe: Callable[[Commit, bool], object] | None = None,
) -> Bisection:
    """Find a step after `good` that fails the check where the one before it passes.

    The branch is only read, so an agent may be at work on it.
    """
    validate_branch(branch)
    validate_check(check, check_timeout)
    validate_callback("on_probe", on_probe)
    repo, steps = branch.repo, _steps(branch, good)
    suspects = steps
    if isinstance(check, str):  # A command sees no difference between steps with one snapshot.
        suspects = [next(alike) for _, alike in groupby(steps, lambda step: step.snapshot)]
    scores: dict[int, Score] = {}

    async def passes(index: int) -> bool:
        if index not in scores:
            scores[index] = await score(repo, suspects[index], check, check_timeout)
            if on_probe:
                on_probe(suspects[index], scores[index].value >= PASS)
        return scores[index].value >= PASS

    def notices() -> Notices:
        return tuple(dict.fromkeys(text for each in scores.values() for text in each.notices))

    def failure(*lines: str) -> ForkbackError:
        return ForkbackError("\n".join(filter(None, [*lines, *notices()])))

    last = len(suspects) - 1
    if await passes(last):
        raise failure(f"The check passes at the head of {branch.name}: nothing broke it.")
    for low in [0] if good else _places_to_start(last):
        if await passes(low):
            break
    else:
        raise failure(
            f"The check failed at each step that was tried, {suspects[0].short_id} included. Name "
            f"one where it passes with --good, or mend the check.",
            scores[last].output.rstrip(),
        )
    high = min(index for index in scores if index > low)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if await passes(middle) else (low, middle)

    bad = suspects[high]
    probes = {suspects[index]: each.value >= PASS for index, each in scores.items()}
    record = await to_the_end(parked_fork, repo, bad, side_name(branch, "bisect"))
    what = check if isinstance(check, str) else getattr(check, "__name__", "the check")
    tried = {step.id: passed for step, passed in probes.items()}
    record.note(f"{bad.short_id} broke {what}", by="bisect", data=tried)
    before = steps[steps.index(bad) - 1]
    return Bisection(bad, before, scores[high].output, probes, record, notices())


def _steps(branch: Branch, good: Revision | None) -> list[Commit]:
    steps = branch.log()[::-1]
    first = branch.repo.log(good)[0] if good else steps[0]
    if first not in steps:
        raise UsageError(
            f"{first.short_id} is no step of {branch.name}. See `forkback log {branch.name}`."
        )
    return steps[steps.index(first) :]


def _places_to_start(last: int) -> Iterator[int]:
    """Steps where the check may pass. The very first often lacks the test or server it needs."""
    yield 0
    for power in range(last.bit_length()):
        yield from (2**power, last - 2**power)
    yield from (last * part // _EVEN_TRIES for part in range(_EVEN_TRIES))

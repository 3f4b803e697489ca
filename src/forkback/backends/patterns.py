"""Glob patterns, with `**` and `{a,b}`."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase

from forkback.backends.protocol import FileError

_MAX_CHOICES = 256
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


def matcher(pattern: str) -> Callable[[str], bool]:
    """A test of whole paths. Brackets also match themselves, as in `app/[...slug]/page.tsx`."""
    choices = [choice.split("/") for choice in _expand(pattern)]
    return lambda path: any(_matches(parts, path.split("/")) for parts in choices)


def split_fixed(pattern: str) -> tuple[str, str]:
    """Split off the leading directories that hold no wildcard, to search only below them."""
    fixed = re.split(r"[*?\[{]", pattern)[0]
    end = fixed.rfind("/") + 1
    return pattern[:end], pattern[end:]


def _expand(pattern: str) -> list[str]:
    pending = [pattern]
    done: list[str] = []
    while pending:
        if len(pending) + len(done) > _MAX_CHOICES:
            raise FileError(f"The pattern has over {_MAX_CHOICES} alternatives. Simplify it.")
        choice = pending.pop()
        if found := _BRACES.search(choice):
            before, after = choice[: found.start()], choice[found.end() :]
            pending += [before + option + after for option in found[1].split(",")]
        else:
            done.append(choice)
    return done


def _matches(parts: list[str], names: list[str]) -> bool:
    reached = {0}  # How many names the parts so far can account for.
    for part in parts:
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(names) and _name_matches(names[n], part)}
        if not reached:
            return False
    return len(names) in reached


def _name_matches(name: str, part: str) -> bool:
    return fnmatchcase(name, part) or fnmatchcase(name, part.replace("[", "[[]"))

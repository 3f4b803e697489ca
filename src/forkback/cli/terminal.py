"""Printing, so that nothing recorded can drive the user's terminal."""

import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NoReturn

import msgspec

from forkback.notices import as_text, shortened

_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SEQUENCE = re.compile(
    r"""(\x1b\[[0-9;]{0,60}m)                   # a colour
    | \x1b\[[0-?]*[ -/]*[@-~] | \x1b[78cM=>]    # another instruction to the screen
    | \x1b\(B | \x0f                            # what `tput sgr0` adds to the end of a colour
    | \x1b\][89];[^\x07\x1b\n]*(?:\x07|\x1b\\)  # the mark of a link, or a report of progress""",
    re.VERBOSE,
)
STOPPED, INTERRUPTED = 3, 130
"""The exit statuses for an agent that is paused or at a limit, and for Ctrl-C."""
TODO_MARKS = {"pending": "[ ]", "in_progress": "[>]", "completed": "[x]"}
PATCH_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def safe(text: str) -> str:
    """Recorded text with its control codes spelled out, so that it cannot drive a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def safe_in_colour(output: str) -> str:
    """As `safe`, for what a command printed. It keeps its colours, and moves no cursor."""
    pieces = _SEQUENCE.split(output)
    return "".join(piece or "" if n % 2 else safe(piece) for n, piece in enumerate(pieces))


def one_line(text: str, width: int) -> str:
    return shortened(safe(" ".join(text.split())), width)


def notify(notices: Iterable[str]) -> None:
    for notice in notices if sys.stderr else ():
        with suppress(OSError):
            print(f"forkback: {safe(notice)}", file=sys.stderr, flush=True)


def fail(problem: object, status: int = 1) -> NoReturn:
    notify([str(problem)])
    sys.exit(status)


def print_json(value: object) -> None:
    import json

    print(json.dumps(msgspec.to_builtins(value, enc_hook=as_text), indent=2), flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip(), flush=True)

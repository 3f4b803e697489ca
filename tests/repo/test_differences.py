"""What people are told of a step's changes."""

import pytest

from forkback.snapshot.lines import invisible_changes
from forkback.trace.conversation import ToolOutcome
from forkback.trace.events import Action
from forkback.trace.messages import ToolMessage

SAME = "The lines are otherwise the same."


@pytest.mark.parametrize(
    ("new", "said"),
    [
        (b"a\r\nb\r\n", ["Its line endings went from LF to CRLF.", SAME]),
        (b"a\rb\r", ["Its line endings went from LF to CR.", SAME]),
        (b"a\r\nc\n", ["Its line endings went from LF to CRLF and LF."]),
        (b"\xef\xbb\xbfa\nb\n", ["It gained a byte order mark.", SAME]),
        (b"a \n\tb\n", ["Only white space changed."]),
        (b"a\nc\n", []),
        (b"a\r\n\0", []),
    ],
)
def test_a_change_that_cannot_be_seen_is_put_in_words(new, said):
    assert invisible_changes(b"a\nb\n", new) == said


def test_a_command_that_the_first_release_cut_is_shown_whole():
    line = f"echo {'x' * 250}; rm y"
    message = ToolMessage("1", "execute", ())
    old = ToolOutcome(
        message=message, label=f"execute {line}"[:200], actions=(Action(line, 0, b""),)
    )
    assert old.summary() == f"execute {line}"

import pytest

from forkback import LocalShellBackend
from forkback.backends.protocol import Scope
from forkback.cli.chat.saved import SavedPrompt
from forkback.errors import UsageError
from forkback.middleware.markdown import read_page


@pytest.fixture
def filled(tmp_path):
    def fill(text, typed):
        (tmp_path / "c.md").write_text(text)
        files = LocalShellBackend(tmp_path).bind(Scope())
        return SavedPrompt("/s/c.md", read_page(files, "c.md")).filled(files, typed)

    return fill


@pytest.mark.parametrize(
    ("text", "typed", "expected"),
    [
        ("Fix $ARGUMENTS.", 'it\'s "bad"', 'Fix it\'s "bad".'),
        ("$0/$ARGUMENTS[1]/$2", '"a b" $0', "a b/$0/$2"),
        ("---\narguments: [issue, to]\n---\n$issue:$to:$other", "7", "7::$other"),
        (r"Costs \$1.00 or \$HOME", "a b", "Costs $1.00 or \\$HOME\n\nARGUMENTS: a b"),
        ("${CLAUDE_SKILL_DIR}/x", "", "/s/x"),
        ("Is !`echo '$9'`; hey!`no`\n```!\necho a\necho b\n```", "", "Is $9; hey!`no`\na\nb"),
        ("$ARGUMENTS", "!`echo ran`", "!`echo ran`"),
        ('!`echo "$0" $ARGUMENTS`', "'$(echo ran)' ;id", "$(echo ran) '$(echo ran)' ;id"),
    ],
)
def test_arguments_and_output_are_filled_in_as_text(filled, text, typed, expected):
    assert filled(text, typed) == expected


def test_a_shell_line_that_fails_stops_the_command(filled):
    assert filled("A !`false`", "") == "A "
    with pytest.raises(UsageError, match=r"status 3\.\nwhy"):
        filled("!`echo why; exit 3`", "")

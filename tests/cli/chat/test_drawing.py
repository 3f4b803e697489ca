import pytest

from forkback.cli.chat.drawing import draw, excerpt, patch_lines
from forkback.cli.chat.markdown import markdown, split_finished
from forkback.cli.chat.picker import Picker

ANSWER = "# Plan\n\n1. one\n\n2. two\n\n```py\na = 1\n\nb = 2\n```\n\n| a |\n| - |\n| b |\n\nEnd."


@pytest.fixture(autouse=True)
def plain(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")


def test_markdown_that_arrives_a_letter_at_a_time_is_cut_only_between_blocks():
    printed, rest = [], ""
    for letter in ANSWER:
        finished, rest = split_finished(rest + letter)
        printed += filter(None, [finished.strip()])
    assert printed == ["# Plan", "1. one\n\n2. two", "```py\na = 1\n\nb = 2\n```"]


@pytest.mark.parametrize(
    "text", ["\x1b[2J", "a&#x202e;b&#27;", "[a](http://x/\x1b\\\x07)", "```\n\x9b2J\r\x08\n```"]
)
def test_no_control_code_gets_through(text):
    for picture in (markdown(text), excerpt(text, 5), patch_lines(f"@@ \n+{text}\n".encode())):
        assert "".join(draw(picture, 80)).isprintable()


def test_a_block_brings_no_blank_lines_of_its_own():
    assert draw(markdown("- one\n- two\n"), 80) == [" • one", " • two"]


def test_long_output_keeps_its_start_and_its_end():
    lines = draw(excerpt("\n".join(map(str, range(100))), 3), 80)
    assert lines == ["0", "… 97 lines", "98", "99"]


def test_stray_keys_approve_nothing():
    picker = Picker(["yes, run it", "no"], preselect=False)
    for typed in ("", " ", "run it", "yesterday"):
        picker.narrow(typed)
        assert picker.chosen is None


@pytest.mark.parametrize(
    ("printed", "drawn"),
    [
        ("\x1b[2m Tests \x1b[22m\x1b[32m1 passed\x1b[39m", "\x1b[2m Tests \x1b[0m\x1b[32m1 passed"),
        ("\x1b[38;2;255;0;0mred\x1b(B\x1b[m", "\x1b[38;5;196mred"),
        ("\x1bc\x1b7\x1b]9;4;1;50\x1b\\\x1b[32mok\x1b[m\x0f", "\x1b[32mok"),
        ("\x1b[?25l10%\r\x1b[2K\x1b[32m100%\x1b[?25h\r\n", "\x1b[32m100%"),
        ("\x1b[8;32mseen\x1b[2J\x1b[1;1H", "\x1b[32mseen"),
        ("\x1b[32m\x1b]8;;http://x\x1b\\a\x1b]8;;\x07\x1b]52;c;\x07", "\x1b[32ma\\x1b]52;c;\\x07"),
    ],
)
def test_output_keeps_its_colours_and_no_other_code(monkeypatch, printed, drawn):
    monkeypatch.delenv("NO_COLOR")
    assert draw(excerpt(printed, 5), 80) == [f"{drawn}\x1b[0m"]

"""What a program printed on a terminal, as plain text."""

import re

_FULL_SCREEN = re.compile(r"\x1b\[\?1049h.*?(?:\x1b\[\?1049l|\Z)", re.DOTALL)
_TO_FIRST_COLUMN = re.compile(r"\x1b\[[01]?G")
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P_^][^\a\x1b\n]*\a?|[ -/]*[0-~])")
_CONTROL = re.compile(r"[\0\a\x0e\x0f]")
_ERASED = re.compile(r"[^\r\n]?\x08")
_ZSH_END_OF_LINE = re.compile(r"[%#] +\r ?\r?\Z")


def without_escapes(text: str) -> str:
    """All of the text, without the codes for colours, links and moves of the cursor."""
    return _ESCAPE.sub("", _TO_FIRST_COLUMN.sub("\r", text)) if "\x1b" in text else text


def plain_text(output: bytes) -> str:
    """It leaves out colours, what a full-screen program drew, and lines that were drawn over."""
    text = _FULL_SCREEN.sub("", output.decode(errors="replace"))
    text = _CONTROL.sub("", without_escapes(text))
    text = _ZSH_END_OF_LINE.sub("", _ERASED.sub("", text))
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))

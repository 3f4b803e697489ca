"""What a program printed on a terminal, as plain text."""

import re

_FULL_SCREEN = re.compile(r"\x1b\[\?1049h.*?(?:\x1b\[\?1049l|\Z)", re.DOTALL)
_TO_FIRST_COLUMN = re.compile(r"\x1b\[[01]?G")
_CONTROL = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P_^][^\a\x1b]*|[ -/]*[0-~])|[\0\a\x0e\x0f]")
_ERASED = re.compile(r"[^\r\n]?\x08")
_ZSH_END_OF_LINE = re.compile(r"[%#] +\r ?\r?\Z")


def plain_text(output: bytes) -> str:
    """It leaves out colours, what a full-screen program drew, and lines that were drawn over."""
    text = _FULL_SCREEN.sub("", output.decode(errors="replace"))
    text = _CONTROL.sub("", _TO_FIRST_COLUMN.sub("\r", text))
    text = _ZSH_END_OF_LINE.sub("", _ERASED.sub("", text))
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))

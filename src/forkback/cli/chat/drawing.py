"""From text and patches to coloured lines that hold no control codes but our own."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.ansi import AnsiDecoder
from rich.color import ColorSystem
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.padding import Padding
from rich.segment import Segment
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from forkback.cli.terminal import PATCH_COLOURS, safe, safe_in_colour
from forkback.repo.report import count

_LONGEST_LINE = 500
_REDRAWN = re.compile(r"^.*\r(?=[^\r])|\r+$")
"""What a progress bar has written over."""
_THEME = {"code": "cyan", "block_quote": "italic"} | {f"h{level}": "bold" for level in range(2, 7)}
_console = Console(
    theme=Theme({f"markdown.{k}": v for k, v in _THEME.items()}), markup=False, emoji=False
)


def draw(picture: RenderableType, width: int) -> list[str]:
    """All output is made safe here, after rendering, as an entity can spell a control code."""
    width = max(width, picture.cell_len) if isinstance(picture, _Unbroken) else width
    options = _console.options.update(width=width, highlight=False)
    return [*map(_coloured, _console.render_lines(picture, options, pad=False))]


def _coloured(line: list[Segment]) -> str:
    while line and not line[-1].text.strip():
        line.pop()
    if line:
        line[-1] = line[-1]._replace(text=line[-1].text.rstrip(" "))
    plain = os.environ.get("NO_COLOR")
    return "".join(
        style.render(safe(text), color_system=ColorSystem.EIGHT_BIT)
        if style and not plain
        else safe(text)
        for text, style, _ in line
    )


def styled(text: str, style: str = "") -> Text:
    return Text(safe(text), style)


def indented(picture: RenderableType) -> RenderableType:
    return Padding(picture, (0, 0, 0, 2), expand=False)


def excerpt(text: str, most: int, style: str = "dim") -> Text:
    """The first lines and the last, which tell how a command went. Its own colours win."""
    lines = text.strip("\n").split("\n")
    if len(lines) > most + 1:
        head = most // 3
        lines[head : head - most] = [f"\x1b[0m… {count(len(lines) - most, 'line')}"]
    # The start of a long line is enough, with room for the codes of its colours.
    starts = (safe_in_colour(_REDRAWN.sub("", line))[: 10 * _LONGEST_LINE] for line in lines)
    decoded = [*map(AnsiDecoder().decode_line, starts)]
    for line in decoded:
        line.expand_tabs()
        line.truncate(_LONGEST_LINE + 1, overflow="ellipsis")
    shown = Text("\n", "" if "\x1b[" in text else style).join(decoded)
    shown.stylize("not conceal not blink")
    return shown


def table(rows: Mapping[str, str]) -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(overflow="fold", max_width=48)
    grid.add_column(overflow="fold")
    for name, text in rows.items():
        grid.add_row(styled(name, "cyan"), styled(text))
    return grid


def link_line(text: str) -> RenderableType:
    """The terminal breaks this line itself, so that its address can still be clicked and copied."""
    return _Unbroken(safe(text), "cyan")


class _Unbroken(Text):
    """A line that is drawn at its own width."""


def patch_lines(patch: bytes, most: int | None = None) -> Text:
    lines = [*_readable_patch(patch.decode(errors="replace").split("\n")[:-1])]
    if most and len(lines) > most:
        lines[most:] = [(f"… {count(len(lines) - most, 'more line')}", "dim")]
    return Text("\n").join(styled(_cut(line) if most else line, style) for line, style in lines)


def _readable_patch(lines: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Give each line with its style. Git's headers are replaced by one line for each file."""
    in_hunk = False
    for line in lines:
        if line.startswith("diff --git "):
            both, in_hunk = line.removeprefix("diff --git "), False
            yield both[: len(both) // 2].replace("a/", "", 1), "bold"
        elif in_hunk := in_hunk or line.startswith("@@ "):
            yield line.removesuffix("\r"), PATCH_COLOURS.get(line[:1], "")
        elif line.startswith(("new file ", "deleted file ", "new mode ", "GIT binary ")):
            yield line.partition(" file")[0].replace("GIT binary patch", "binary"), "dim"


def _cut(line: str) -> str:
    line = line.removesuffix("\r")
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}…"


@dataclass
class Clipped:
    """The first rows of a picture."""

    picture: RenderableType
    rows: int

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = console.render_lines(self.picture, options, pad=False, new_lines=True)
        if len(lines) > self.rows:
            lines[self.rows - 1 :] = [[Segment("…\n")]]
        for line in lines:
            yield from line

"""The live rows at the bottom of the terminal."""

from collections.abc import Callable

from prompt_toolkit import ANSI
from prompt_toolkit.application import get_app
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Filter
from prompt_toolkit.layout import (
    AnyContainer,
    BufferControl,
    CompletionsMenu,
    ConditionalContainer,
    Dimension,
    FormattedTextControl,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.widgets import SearchToolbar
from rich.console import Group, RenderableType
from rich.rule import Rule

from forkback.cli.chat.drawing import draw

Picture = Callable[[], RenderableType]
_ROWS_BELOW = 6


def layout(
    above: Picture, draft: Buffer, answer: Buffer, asking: Filter, status: Picture
) -> Layout:
    """An answer takes the place of the draft while a question is open."""
    search = SearchToolbar()
    searchable = BufferControl(draft, search_buffer_control=search.control, preview_search=True)
    rows: list[AnyContainer] = [
        _panel(above),
        ConditionalContainer(_field(searchable), ~asking),
        ConditionalContainer(_field(BufferControl(answer)), asking),
        search,
        CompletionsMenu(max_height=8),
        _panel(lambda: Group(Rule(style="dim"), status())),
        Window(height=Dimension(preferred=0)),
    ]
    return Layout(HSplit(rows), draft)


def _panel(picture: Picture) -> Window:
    def text() -> ANSI:
        rows, columns = get_app().output.get_size()
        return ANSI("\n".join(draw(picture(), columns)[-max(rows - _ROWS_BELOW, 1) :]))

    return Window(FormattedTextControl(text), dont_extend_height=True)


def _field(control: BufferControl) -> Window:
    return Window(
        control,
        wrap_lines=True,
        dont_extend_height=True,
        height=Dimension(min=1, max=15),
        get_line_prefix=lambda line, wrapped: "  " if line or wrapped else [("bold", "> ")],
    )

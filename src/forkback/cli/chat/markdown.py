"""Drawing Markdown. It is slow to load, so the chat takes typing before it is imported."""

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown
from rich.syntax import Syntax

from forkback.cli.terminal import safe

# HTML is turned off, or `List<String>` would be taken for a tag and dropped.
_parser = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])


def markdown(text: str) -> RenderableType:
    return _Trimmed(_Markdown(safe(text)))


def split_finished(text: str) -> tuple[str, str]:
    """Markdown that is still arriving, as the blocks that can no longer change and the rest."""
    lines = text.split("\n")
    tokens = _parser.parse("\n".join(lines[:-1]))
    last = max((each.map[0] for each in tokens if each.map and each.level == 0), default=0)
    return "\n".join(lines[:last]), "\n".join(lines[last:])


class _Trimmed:
    """Drops the blank lines around a list or a table, as blocks are printed one by one."""

    def __init__(self, picture: RenderableType) -> None:
        self._picture = picture

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = console.render_lines(self._picture, options, pad=False, new_lines=True)
        filled = [n for n, line in enumerate(lines) if any(part.text.strip() for part in line)]
        for line in lines[filled[0] : filled[-1] + 1] if filled else ():
            yield from line


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.justify = "default"
        yield self.text


class _Code(CodeBlock):
    """A code block with no margin, so that it can be copied as it is."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Markdown(Markdown):
    elements = Markdown.elements | {"heading_open": _Heading, "fence": _Code, "code_block": _Code}

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = _parser.parse(text)

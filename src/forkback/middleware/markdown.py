"""The Markdown files in which people instruct agents: their front matter and their @paths."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from forkback.backends import operations
from forkback.backends.protocol import Files

NAMES_A_FILE = re.compile(r"^[~./]|\.\w{1,4}$")
"""Other words after an @, such as a package's or a person's name, may be missing in silence."""
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_QUOTED = r"[\"'].*[\"']\s*$"
_PLAIN_VALUE = re.compile(
    rf"^([\w-]+:)[ \t]+(?![|>][-+\d]*\s*$|{_QUOTED})(\S.*(?:\n[ \t]+.*)*)", re.MULTILINE
)
_PLAIN_ITEM = re.compile(r"^([ \t]*-)[ \t]+([*{].*?)[ \t]*$", re.MULTILINE)
_MAX_FRONT_MATTER = 20_000
_ITEM = re.compile(r"(?:[^,{(]|\{[^{}]*\}|\([^()]*\)|[{(])+")
"""An item of a list with commas. Those in `*.{ts,tsx}` and `Bash(a, b)` do not end one."""
_MENTION = re.compile(r'(?<![^\s(*])@(?:"([^"\n]+)"|((?:\\ |\S)+))')
_CODE_SPAN = re.compile(r"(?<!`)(`+)(?!`).+?(?<!`)\1(?!`)", re.DOTALL)
_COMMENT = re.compile(r"<!--.*?-->", re.DOTALL)


class Page(NamedTuple):
    fields: dict[str, Any]
    body: str
    fault: str = ""
    """Why its front matter could not be read, if it could not."""

    def line(self, key: str) -> str:
        """A field as one line of text."""
        return ", ".join(" ".join(value.split()) for value in self._values(key))

    def items(self, key: str) -> list[str]:
        """A field that is a YAML list, or a text with commas."""
        found = (item.strip() for value in self._values(key) for item in _ITEM.findall(value))
        return [item for item in found if item]

    def flag(self, key: str, default: bool) -> bool:
        value = self.line(key).lower()
        return value in ("true", "yes", "on", "1") if value else default

    def _values(self, key: str) -> list[str]:
        value = self.fields.get(key)
        values = value if isinstance(value, list) else [value]
        return [each for each in values if isinstance(each, str)]


def read_page(files: Files, path: str) -> Page:
    text = operations.read_text(files, path).replace("\r", "\n")
    # Text that was copied from a web page often has no-break spaces.
    if not (found := _FRONT_MATTER.match(text[:_MAX_FRONT_MATTER].replace("\xa0", " "))):
        return Page({}, text.strip())
    try:
        return Page(_fields(found[1]), text[found.end() :].strip())
    except ValueError as error:
        return Page({}, text.strip(), f"its front matter is not valid YAML: {error}.")


def _fields(front_matter: str) -> dict[str, Any]:
    import yaml

    def quote(found: re.Match[str]) -> str:
        return f"{found[1]} {json.dumps(found[2], ensure_ascii=False)}"

    # People write `description: Use when: x` and `- **/*.py`, which are not YAML until quoted.
    items_quoted = _PLAIN_ITEM.sub(quote, front_matter).expandtabs(2)  # YAML forbids tabs here.
    cause = "it has no `key: value` lines"
    for attempt in (front_matter, items_quoted, _PLAIN_VALUE.sub(quote, items_quoted)):
        try:
            fields = yaml.load(attempt, yaml.BaseLoader)  # It makes only strings, lists and dicts.
        except (yaml.YAMLError, RecursionError) as error:
            cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        else:
            if isinstance(fields, dict | None):
                return fields or {}
    raise ValueError(cause)


def pages_below(files: Files, folder: str, depth: int = 4) -> Iterator[str]:
    """The Markdown files in a folder and its subfolders. `depth` ends a circle of links."""
    for entry in operations.listing_if_any(files, folder):
        if not entry.is_dir and entry.path.lower().endswith(".md"):
            yield entry.path
        elif entry.is_dir and depth:
            yield from pages_below(files, entry.path, depth - 1)


def mentions(text: str) -> list[str]:
    """The paths that follow an @, outside code and without the punctuation of their sentence."""
    if "@" not in text:
        return []
    prose = (_CODE_SPAN.sub("", block.content) for block in _blocks(text) if block.type == "inline")
    paths = (
        quoted or plain.partition("#")[0].rstrip(".,;:!?)*").replace("\\ ", " ")
        for paragraph in prose
        for quoted, plain in _MENTION.findall(paragraph)
    )
    return list(dict.fromkeys(filter(None, paths)))


def without_comments(text: str) -> str:
    """An HTML comment on lines of its own is a remark for people. One in a code block stays."""
    if "<!--" not in text:
        return text
    lines = text.split("\n")
    for block in reversed(_blocks(text)):
        if block.type == "html_block" and block.content.lstrip().startswith("<!--"):
            start, end = block.map
            lines[start:end] = _COMMENT.sub("", "\n".join(lines[start:end])).splitlines()
    return "\n".join(lines).strip()


def _blocks(text: str) -> list[Any]:
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark").disable("inline").parse(text)

"""The pattern language of `.gitignore` files."""

import codecs
import re
from typing import NamedTuple

# These are compiled on first use, as every command loads this module and few parse a pattern.
_TOKEN = rb"(?s)\\.|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^\]])*\]|\*+|."
_SET_ITEM = rb"(?s)\[:(\w+):\]|(\\.|.)(?:-(\\.|.))?"
_TRAILING_SPACES = rb"(?s)((?:\\.|[^\\ ]| +(?=[^ ])|\\\Z)*+) *"
_NOTHING = rb"(?!)"
_CLASSES = {
    b"alnum": rb"a-zA-Z0-9",
    b"alpha": rb"a-zA-Z",
    b"blank": rb" \t",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": rb"0-9",
    b"graph": rb"!-~",
    b"lower": rb"a-z",
    b"print": rb" -~",
    b"punct": rb"!-/:-@\[-`{-~",
    b"space": rb" \t\n\r",
    b"upper": rb"A-Z",
    b"xdigit": rb"0-9a-fA-F",
}


class Pattern(NamedTuple):
    regex: re.Pattern[bytes]
    """Matches a whole path, relative to the directory that the pattern is for."""
    negated: bool
    directories_only: bool


def parse(text: bytes, *, ignore_case: bool = False) -> list[Pattern]:
    patterns, flags = [], re.DOTALL | (re.IGNORECASE if ignore_case else 0)
    for raw in text.removeprefix(codecs.BOM_UTF8).split(b"\n"):
        line = re.sub(_TRAILING_SPACES, rb"\1", raw.removesuffix(b"\r"), count=1)
        glob = line.removeprefix(b"!").removesuffix(b"/")
        if glob and not line.startswith(b"#"):
            regex = re.compile(_translate(glob), flags)
            patterns.append(Pattern(regex, line.startswith(b"!"), line.endswith(b"/")))
    return patterns


def verdict(patterns: list[Pattern], path: bytes, is_dir: bool) -> bool | None:
    """Whether the last pattern that matches ignores the path. None if none matches."""
    for regex, negated, directories_only in reversed(patterns):
        if (is_dir or not directories_only) and regex.fullmatch(path):
            return not negated
    return None


class Rules(NamedTuple):
    """What holds for the entries of one directory."""

    lists: tuple[tuple[bytes, list[Pattern]], ...] = ()
    """Weakest first, each with the way from its own directory to this one."""
    all_excluded: bool = False

    def exclude(self, name: bytes, is_dir: bool = False) -> bool:
        if self.all_excluded:
            return True
        for way, patterns in reversed(self.lists):
            if patterns and (found := verdict(patterns, way + name, is_dir)) is not None:
                return found
        return False

    def inside(self, name: bytes) -> "Rules":
        """Those for a subdirectory, before its own `.gitignore` is added."""
        lists = tuple((way + name + b"/", patterns) for way, patterns in self.lists)
        return Rules(lists, self.exclude(name, is_dir=True))

    def plus(self, patterns: list[Pattern]) -> "Rules":
        return self._replace(lists=(*self.lists, (b"", patterns))) if patterns else self


def _translate(glob: bytes) -> bytes:
    if b"/" not in glob:
        return rb"(?:[^/]*/)*+" + _name(glob)
    *parents, last = glob.removeprefix(b"/").split(b"/")
    above = (rb"(?:[^/]*/)*" if _is_any_depth(name) else _name(name) + b"/" for name in parents)
    return b"".join(above) + (rb".+" if _is_any_depth(last) else _name(last))


def _is_any_depth(name: bytes) -> bool:
    return len(name) > 1 and not name.strip(b"*")


def _name(glob: bytes) -> bytes:
    pieces = [b""]
    for token in re.findall(_TOKEN, glob):
        if token.startswith(b"*"):
            pieces.append(b"")
        else:
            pieces[-1] += _character(token)
    if len(pieces) == 1:
        return pieces[0]
    # Each middle piece takes its first match for good, so that many stars cannot take for ever.
    middle = b"".join(rb"(?>[^/]*?%s)" % piece for piece in pieces[1:-1])
    return pieces[0] + middle + rb"[^/]*" + pieces[-1]


def _character(token: bytes) -> bytes:
    if token == b"?":
        return rb"[^/]"
    if token in (b"[", b"\\"):  # Left unfinished.
        return _NOTHING
    return _set(token[1:-1]) if token.startswith(b"[") else re.escape(token[-1:])


def _set(body: bytes) -> bytes:
    negated = body[:1] in b"!^"
    items = b""
    for name, low, high in re.findall(_SET_ITEM, body[negated:]):
        if name and name not in _CLASSES:
            return _NOTHING
        items += (
            _CLASSES[name] if name else rb"\x%02x-\x%02x" % (low[-1], max(low[-1:] + high[-1:]))
        )
    return rb"(?!/)[%s%s]" % (b"^" * negated, items)

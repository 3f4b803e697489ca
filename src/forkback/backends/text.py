"""Text as people save it: read in any common encoding, and written back the way it was."""

import codecs
import re
from dataclasses import dataclass

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # Before UTF-16, whose mark starts the same way.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_LEGACY = ("cp1252", "gb18030", "cp932", "cp949", "big5", "euc_jp", "cp1251")
_DECLARATION = re.compile(rb"""(?:coding[:=]|charset[= ])\s*["']?([-\w.]+)""")
_LONE_ACCENTS = re.compile(rb"(?:[\0-\x7f]|[\xc0-\xff](?![\x80-\xff]))*+")
_COMMON_CHINESE = re.compile(rb"(?:[\0-\x7f]|[\xa1-\xa3\xb0-\xd7][\xa1-\xfe])*+")
_HANGUL = re.compile(rb"(?:[\0-\x7f]|[\xa1-\xa3\xb0-\xc8][\xa1-\xfe])*+")
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19]")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True, slots=True)
class Document:
    """A decoded file. Encoding `text` again gives the very bytes it came from."""

    text: str
    encoding: str = "utf-8"
    mark: bytes = b""
    doubt: str = ""
    """What a reader should be told, when the encoding is not certain."""

    @property
    def newline(self) -> str:
        return "\r\n" if 2 * self.text.count("\r\n") > self.text.count("\n") else "\n"

    @property
    def plain(self) -> str:
        """The text with LF line ends, and a replacement mark for each byte that is not text."""
        return printable(self.text.replace("\r\n", "\n"))

    @property
    def lines(self) -> list[str]:
        """Lines as `grep -n` counts them: a form feed does not end one."""
        return self.plain.removesuffix("\n").split("\n") if self.text else []

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.encoding, "surrogateescape")


def printable(text: str) -> str:
    return _STRAY_BYTE.sub("\ufffd", text)


def decode(data: bytes) -> Document | None:
    """None if the data is not text."""
    for mark, encoding in _MARKS.items():
        if data.startswith(mark) and (document := _exactly(data, encoding, mark)):
            return document
    if b"\0" in data:
        return _unmarked_utf16(data)
    return _exactly(data, "utf-8") or _declared(data) or _guessed(data)


def spellings(text: str) -> list[bytes]:
    """The bytes that stand for `text` in each encoding that `decode` is likely to meet."""
    found = {text.encode(name, "ignore"): name for name in ("utf-8", *_LEGACY)}
    whole = [data for data, name in found.items() if data.decode(name, "replace") == text]
    return [*whole, *(text.encode(name, "replace") for name in dict.fromkeys(_MARKS.values()))]


def _exactly(data: bytes, encoding: str, mark: bytes = b"", doubt: str = "") -> Document | None:
    try:
        document = Document(data[len(mark) :].decode(encoding), encoding, mark, doubt)
        return document if document.encode(document.text) == data else None
    except (UnicodeError, LookupError):
        return None


def _unmarked_utf16(data: bytes) -> Document | None:
    """Source code is mostly ASCII, so in UTF-16 most bytes on one side are zero."""
    for encoding, high_bytes in (("utf-16-le", data[1::2]), ("utf-16-be", data[::2])):
        if 2 * high_bytes.count(0) > len(high_bytes):
            document = _exactly(data, encoding)
            if document and not _CONTROL.search(document.text):
                return document
    return None


def _declared(data: bytes) -> Document | None:
    found = _DECLARATION.search(data[:500])
    return _exactly(data, found[1].decode()) if found else None


def _guessed(data: bytes) -> Document:
    text = data.decode(errors="surrogateescape")
    stray = len(_STRAY_BYTE.findall(text))
    sound = len(text) - len(text.encode("ascii", "ignore")) - stray
    if stray > sound and (encoding := _likeliest(data)):
        doubt = f"The file is not UTF-8 and names no encoding; {encoding} is a guess."
        if document := _exactly(data, encoding, doubt=doubt):
            return document
    doubt = "The file's encoding is unclear. Bytes that are not UTF-8 show as \ufffd and are kept."
    return Document(text, doubt=doubt)


def _likeliest(data: bytes) -> str | None:
    # The ASCII lines of a source file would only drown the evidence.
    sample = b"\n".join([line for line in data.split(b"\n") if not line.isascii()][:200])
    # A comment or two is too little for statistics, but these two cases show in the bytes.
    if _LONE_ACCENTS.fullmatch(sample):
        return "cp1252"
    if _COMMON_CHINESE.fullmatch(sample) and not _HANGUL.fullmatch(sample):
        return "gb18030"
    from charset_normalizer import from_bytes

    best = from_bytes(sample, cp_isolation=list(_LEGACY)).best()
    return best.encoding if best else None

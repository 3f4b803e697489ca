"""The file tools, written once for every backend.

Each returns what the model is told, and its docstring is the description that the model reads.
"""

import errno
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import filterfalse
from typing import Literal

from forkback.backends.flat import as_prefix
from forkback.backends.ignored import Ignored, scan_unignored
from forkback.backends.patterns import matcher, split_fixed
from forkback.backends.protocol import FileError, Files, MissingFileError, home_of
from forkback.backends.text import Document, decode, printable, spellings
from forkback.models import images
from forkback.sandbox.files import Entry
from forkback.trace import messages
from forkback.trace.messages import Attachment, Image

PAGE_LINES = 1000
_PAGE_CHARS = 50_000
_MATCH_CHARS = 2000
_MAX_PDF_BYTES = 15_000_000  # Twenty million as base64, the most that Gemini takes in a request.
_IMAGE_STARTS = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


def listing(files: Files, path: str) -> list[Entry]:
    with _at(files, path) as directory:
        return sorted(files.entries(directory))


def listing_if_any(files: Files, path: str) -> list[Entry]:
    """As `listing`, but empty where there is no directory that can be read."""
    with suppress(FileError):
        return listing(files, path)
    return []


def ls(files: Files, path: str = ".") -> str:
    """List a directory."""
    lines = (
        f"{entry.path}/" if entry.is_dir else f"{entry.path} ({entry.size} bytes)"
        for entry in listing(files, path)
    )
    return _results(lines) or "The directory is empty."


def glob(files: Files, pattern: str, path: str | None = None, include_ignored: bool = False) -> str:
    """Find files under `path` by a pattern such as `**/*.py`. It skips what Git ignores."""
    fixed, rest = split_fixed(pattern)
    matches, below = matcher(rest), []
    with _at(files, fixed if _is_at_home(fixed) else posixpath.join(path or ".", fixed)) as top:
        try:
            below = files.walk(top)
        except FileNotFoundError:
            if not fixed:
                raise
        found = sorted(file for file in below if matches(file.removeprefix(as_prefix(top))))
        # A pattern with no wildcard names one file, which is to ask for it.
        is_asked = include_ignored or found == [as_prefix(top) + rest]
        shown = _results(found if is_asked else filterfalse(Ignored(files, top, below), found))
    if found and not shown:
        return f"Only files that Git ignores match {pattern}. Set include_ignored to see them."
    return shown or f"No file matches {pattern}. `**/` matches at any depth."


def grep(
    files: Files,
    pattern: str,
    path: str | None = None,
    glob: str | None = None,
    output_mode: Literal["files_with_matches", "content", "count"] = "files_with_matches",
    include_ignored: bool = False,
) -> str:
    """Find literal text, not a regex, in files that Git does not ignore. `glob` filters names."""
    if not pattern or "\n" in pattern:
        raise FileError("The pattern must be some text within one line.")
    matches = matcher("**/" + (glob or "*").removeprefix("./").lstrip("/"))
    skipped: list[str] = []

    def report(file: str, data: bytes) -> list[str]:
        document = decode(data)
        lines = enumerate(document.lines if document else (), 1)
        hits = [f"{file}:{n}:{_around(pattern, line)}" for n, line in lines if pattern in line]
        if not hits or output_mode == "content":
            return hits
        return [f"{file}:{len(hits)}" if output_mode == "count" else file]

    with _at(files, path or ".") as top:
        scan = files.scan if include_ignored else partial(scan_unignored, files, skipped=skipped)
        candidates = scan(top, matches, spellings(pattern))
        if found := _results(line for candidate in candidates for line in report(*candidate)):
            return found
    hint = " Files that Git ignores are searched only with include_ignored." if skipped else ""
    return f"No matches. The pattern is literal text, not a regular expression.{hint}"


def read_text(files: Files, path: str) -> str:
    """A whole text file, with LF line ends."""
    with _at(files, path) as file:
        return _document(file, files.read(file)).plain


def locate(files: Files, path: str) -> str:
    """The absolute path that the file tools would take it for."""
    with _at(files, path) as file:
        return file


def write_bytes(files: Files, path: str, data: bytes) -> None:
    with _at(files, path) as file:
        files.write(file, data)


def read_file(
    files: Files, file_path: str, offset: int = 0, limit: int = PAGE_LINES
) -> str | Attachment:
    """Read up to `limit` numbered lines of a file, after skipping `offset`, or an image or PDF."""
    if offset < 0 or limit < 1:
        raise FileError("offset counts lines from 0, and limit must be at least 1.")
    with _at(files, file_path) as file:
        data = files.read(file)
        return as_attachment(file, data) or _page(_document(file, data), offset, limit)


def write_file(files: Files, file_path: str, content: str) -> str:
    """Create or replace a whole file, and any directories above it."""
    with _at(files, file_path) as file:
        old = Document("")
        with suppress(OSError):  # A file that is replaced keeps its encoding and its line ends.
            old = decode(files.read(file)) or old
        if old.newline == "\r\n":
            content = _with_newline(content, "\r\n")
        try:
            data, remark = old.encode(content), ""
        except UnicodeEncodeError:
            data = content.encode(errors="replace")
            remark = f" It is now UTF-8, as {old.encoding} cannot hold the text."
        files.write(file, data)
    return printable(f"Wrote {file}.{remark}")


def edit_file(
    files: Files, file_path: str, old_string: str, new_string: str, replace_all: bool = False
) -> str:
    """Replace exact text, given without line numbers. It must occur once, unless `replace_all`."""
    if not old_string:
        raise FileError("old_string is empty. To write a whole file, use write_file.")
    if old_string == new_string:
        raise FileError("old_string and new_string are the same, so there is nothing to change.")
    with _at(files, file_path) as file:
        document = _document(file, files.read(file))
        text, count = _replace(document, old_string, new_string)
        if not count:
            raise FileError(f"old_string is not in {file}. Read the file, and copy it exactly.")
        if count > 1 and not replace_all:
            raise FileError(
                f"old_string occurs {count} times in {file}. Include more of the text around it, "
                "or set replace_all."
            )
        try:
            files.write(file, document.encode(text))
        except UnicodeEncodeError as error:
            raise FileError(
                f"{file} is in {document.encoding}, which cannot hold "
                f"{error.object[error.start]!r}. Nothing was changed."
            ) from None
    places = "1 place" if count == 1 else f"{count} places"
    return printable(f"Edited {file} in {places}. {document.doubt}".strip())


def delete(files: Files, file_path: str) -> str:
    """Delete one file."""
    with _at(files, file_path) as file:
        files.delete(file)
    return printable(f"Deleted {file}.")


@contextmanager
def _at(files: Files, path: str) -> Iterator[str]:
    """Give the path in the form that backends take, and name it in whatever goes wrong there."""
    if "\0" in path or len(path) > 4096:
        raise FileError("A path has at most 4,096 characters, and no NUL among them.")
    try:
        if _is_at_home(path):
            path = home_of(files) + path[1:]
        path = "/" + posixpath.normpath(posixpath.join(files.cwd, path)).lstrip("/")
        yield path
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        cause = "Not a regular file" if error.errno == errno.EINVAL else error.strerror
        raise kind(printable(f"{path}: {cause or error}.")) from None


def _is_at_home(path: str) -> bool:
    return path.partition("/")[0] == "~"


def _document(file: str, data: bytes) -> Document:
    document = decode(data)
    if document is None:
        raise FileError(f"{file} is a binary file of {len(data)} bytes, not text.")
    return document


def as_attachment(file: str, data: bytes) -> Attachment | None:
    if not data.startswith(b"%PDF-"):
        return as_image(file, data)
    if len(data) > _MAX_PDF_BYTES:
        raise FileError(f"{file} is over {_MAX_PDF_BYTES:,} bytes. Split it, or extract its text.")
    return messages.Document("application/pdf", data)


def as_image(file: str, data: bytes) -> Image | None:
    """This blocks if the image is larger than providers take, as it is then scaled down."""
    kind = next((kind for kind, start in _IMAGE_STARTS.items() if re.match(start, data)), None)
    if not kind:
        return None
    if len(data) <= images.MAX_BYTES:
        return Image(kind, data)
    scaled = images.fit_image(Image(kind, data))
    if isinstance(scaled, Image) and len(scaled.data) <= images.MAX_BYTES:
        return scaled
    raise FileError(
        f"{file} is over {images.MAX_BYTES:,} bytes, and is damaged or has too many pixels to be "
        "scaled down. Make a smaller copy of it."
    )


def _page(document: Document, offset: int, limit: int) -> str:
    # A line longer than a page counts as several, under one number, so all of it can be reached.
    lines = [
        (number, line[start : start + _PAGE_CHARS])
        for number, line in enumerate(document.lines, 1)
        for start in range(0, len(line) or 1, _PAGE_CHARS)
    ]
    if not lines:
        return "The file is empty."
    if offset >= len(lines):
        raise FileError(f"offset {offset} is past the end: the file has {lines[-1][0]} lines.")
    page, _ = _fill(f"{number:6}\t{line}" for number, line in lines[offset : offset + limit])
    if (end := offset + len(page)) < len(lines):
        shown = f"Lines {lines[offset][0]} to {lines[end - 1][0]} of {lines[-1][0]}"
        page.append(f"[{shown}. Go on with offset={end}.]")
    if document.doubt:
        page.append(f"[{document.doubt}]")
    return "\n".join(page)


def _results(lines: Iterable[str]) -> str:
    page, more = _fill(lines)
    if more:
        page.append(f"[Only the first {len(page)} are shown. Narrow the search.]")
    return printable("\n".join(page))


def _fill(lines: Iterable[str]) -> tuple[list[str], bool]:
    """As many lines as fit a page, at least one, and whether any are left."""
    page: list[str] = []
    size = 0
    for line in lines:
        size += len(line) + 1
        if page and size > _PAGE_CHARS:
            return page, True
        page.append(line)
    return page, False


def _around(pattern: str, line: str) -> str:
    """The part of a long line where the pattern is."""
    if len(line) <= _MATCH_CHARS:
        return line
    start = max(0, line.find(pattern) - _MATCH_CHARS // 4)
    end = min(len(line), start + _MATCH_CHARS)
    return f"{line[start:end]} [Characters {start + 1} to {end} of {len(line)}.]"


def _replace(document: Document, old: str, new: str) -> tuple[str, int]:
    """Replace text whatever its line ends are. The new lines end as those that they replace."""
    lines = _with_newline(old, "\n").split("\n")
    usual = document.newline

    def replacement(found: re.Match[str]) -> str:
        return _with_newline(new, Document(found[0]).newline if len(lines) > 1 else usual)

    return re.subn(r"\r?\n".join(map(re.escape, lines)), replacement, document.text)


def _with_newline(text: str, newline: str) -> str:
    return text.replace("\r\n", "\n").replace("\n", newline)

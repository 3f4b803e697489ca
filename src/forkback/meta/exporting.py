"""Writing a run in the formats that other tools read."""

import os
from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from io import TextIOBase
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import BinaryIO, Literal

import msgspec

from forkback import Commit, Repo
from forkback.errors import UsageError
from forkback.meta.atif import SaveImage, trajectory
from forkback.meta.training import examples, tree_note
from forkback.notices import as_text
from forkback.repo.repo import Revision
from forkback.repo.report import explained
from forkback.trace.messages import Image

_ATIF_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


@explained()
def export(
    repo: Repo,
    revision: Revision,
    to: str | os.PathLike[str] | BinaryIO,
    *,
    format: Literal["atif", "jsonl"] | None = None,
) -> None:
    """Write a run to a path or a binary file. The format is ATIF unless a path ends in .jsonl."""
    if format not in ("atif", "jsonl", None):
        raise UsageError(f'The format is "atif" or "jsonl", not {format!r:.80}.')
    if not isinstance(repo, Repo):
        raise UsageError(f"export takes a Repo first, such as branch.repo, not {repo!r:.80}.")
    is_binary = hasattr(to, "writelines") and not isinstance(to, TextIOBase)
    if not (is_binary or isinstance(to, str | os.PathLike)):
        raise UsageError(f"Export to a path, or a binary file like sys.stdout.buffer: {to!r:.80}.")
    head = repo.resolve(revision)
    if not isinstance(to, str | os.PathLike):
        to.writelines(_lines(repo, head, format == "jsonl", lambda _: None))
        return
    path = Path(to)
    as_lines = format == "jsonl" if format else path.suffix == ".jsonl"
    with TemporaryFile() as draft:  # A run that cannot be read must overwrite nothing.
        draft.writelines(_lines(repo, head, as_lines, partial(_save_beside, path)))
        draft.seek(0)
        with path.open("wb") as file:
            copyfileobj(draft, file)


def _lines(repo: Repo, head: Commit, as_lines: bool, save_image: SaveImage) -> Iterator[bytes]:
    if as_lines:
        yield from (
            msgspec.json.encode(each, enc_hook=as_text) + b"\n" for each in examples(repo, head)
        )
    elif tree_note(head):
        raise UsageError(
            "ATIF holds one run, and this is a tree of rollouts. Export it in the format jsonl, or "
            "export the branch of each leaf."
        )
    else:
        whole = msgspec.json.encode(trajectory(repo, head, save_image), enc_hook=as_text)
        yield msgspec.json.format(whole) + b"\n"


def _save_beside(document: Path, image: Image) -> str | None:
    if image.media_type not in _ATIF_IMAGES:
        return None
    name = f"{sha256(image.data).hexdigest()[:16]}.{image.media_type.removeprefix('image/')}"
    folder = document.with_name(f"{document.stem}-images")
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(image.data)
    return f"{folder.name}/{name}"

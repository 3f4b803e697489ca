"""Writing a run in the formats that other tools read."""

import os
from functools import partial
from hashlib import sha256
from io import TextIOBase
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import BinaryIO, Literal

import msgspec

from forkback import Commit, Repo
from forkback.errors import ForkbackError, UsageError
from forkback.meta.atif import SaveImage, trajectory
from forkback.meta.training import examples, tree_note
from forkback.notices import Notice, Notices, as_text
from forkback.repo.repo import Revision
from forkback.repo.report import explained
from forkback.trace.messages import Image

_ATIF_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TREE_AS_ATIF = Notice(
    "export-incomplete",
    "The export holds none of the tree's rollouts, as ATIF has room for one run. Export the tree "
    "in the format jsonl, or export the branch of each leaf.",
)
_NO_TURNS = Notice(
    "export-incomplete",
    "The export is empty, as no model turn leads to that step. After rollouts, export the tree's "
    "own branch.",
)


@explained()
def export(
    repo: Repo,
    revision: Revision,
    to: str | os.PathLike[str] | BinaryIO,
    *,
    format: Literal["atif", "jsonl"] | None = None,
) -> Notices:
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
        return _write(repo, head, to, format == "jsonl", lambda _: None)
    path = Path(to)
    if not path.parent.is_dir():
        raise ForkbackError(f"The folder of {path} does not exist. Make it, or export elsewhere.")
    as_lines = format == "jsonl" if format else path.suffix == ".jsonl"
    with TemporaryFile() as draft:  # A run that cannot be read must overwrite nothing.
        notices = _write(repo, head, draft, as_lines, partial(_save_beside, path))
        draft.seek(0)
        with path.open("wb") as file:
            copyfileobj(draft, file)
    return notices


def _write(repo: Repo, head: Commit, to: BinaryIO, as_lines: bool, save: SaveImage) -> Notices:
    if not as_lines:
        whole = msgspec.json.encode(trajectory(repo, head, save), enc_hook=as_text)
        to.writelines([msgspec.json.format(whole), b"\n"])
        return (_TREE_AS_ATIF,) if tree_note(head) else ()
    is_empty = True
    for example in examples(repo, head):
        to.writelines([msgspec.json.encode(example, enc_hook=as_text), b"\n"])
        is_empty = False
    return (_NO_TURNS,) if is_empty else ()


def _save_beside(document: Path, image: Image) -> str | None:
    if image.media_type not in _ATIF_IMAGES:
        return None
    name = f"{sha256(image.data).hexdigest()[:16]}.{image.media_type.removeprefix('image/')}"
    folder = document.with_name(f"{document.stem}-images")
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(image.data)
    return f"{folder.name}/{name}"

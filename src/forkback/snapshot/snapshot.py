"""The files and processes of a sandbox at one moment."""

import msgspec
from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.snapshot.tree import EMPTY_DIRECTORY, Entry, stored_form
from forkback.trace.events import Record
from forkback.trace.permissions import Permissions


class User(Record, frozen=True):
    uid: int
    gid: int
    groups: tuple[int, ...] = ()


class ProcessRecord(Record, frozen=True):
    """A live process, with what it takes to start it again."""

    pid: int
    parent: int
    """0 when its parent has ended."""
    argv: tuple[bytes, ...]
    cwd: bytes = b""
    executable: bytes = b""
    environment: bytes = b""
    """The id of an object that holds its variables, each ended by a zero byte.

    One that was passed in by name has only its name.
    """
    log: bytes = b""
    """The file that its output goes to, if it goes to one."""
    is_subshell: bool = False
    """A part of a shell line. Its arguments are the whole line, so it is never started again."""
    holds_terminal: bool = False
    """It only gives a terminal to its child, whose shell line is its last argument."""
    restarted: str = ""
    """Why it was started anew in this branch, instead of restored with its memory."""
    user: User | None = None
    """Who it runs as, if that is not the sandbox's own user."""
    umask: int | None = None
    root: bytes = b""
    """The directory that `chroot` confines it to, if any."""
    forked_from: int = 0
    """The id under which its program was started, if it is a fork of that process."""

    @property
    def command(self) -> str:
        if self.is_subshell:
            return f"{self.argv[0].decode(errors='replace')} (a subshell)"
        words = (b"terminal:", self.argv[-1]) if self.holds_terminal else self.argv
        return b" ".join(words).decode(errors="replace")


class Origin(Record, frozen=True):
    """The user's workspace, as the branch last read it at its start or in a sync."""

    tree: Entry = EMPTY_DIRECTORY
    time: float = 0.0
    path: bytes = b""
    home: bytes = b""
    """Where it and its user's home are, so that a pull can move the paths that name them."""
    protected: tuple[bytes, ...] = ()
    """The user's paths that the branch changed while Git ignored them, which it no longer does."""


class BaseImage(Record, frozen=True):
    """The container image that lies beneath a branch's files, in place of the host."""

    digest: str
    """The digest of its manifest, or of its configuration if it has none. This identifies it."""
    reference: str = ""
    """How the user named it, which tells another machine where to look for that digest."""
    workdir: str = ""
    """Where the branch's workspace lies in it."""


class Snapshot(Record, frozen=True):
    workspace: Entry = EMPTY_DIRECTORY
    """The whole workspace."""
    system: Entry | None = None
    """What was written anywhere else, from `/` down. It lies over the live host."""
    origin: Origin = Origin()
    processes: tuple[ProcessRecord, ...] = ()
    checkpoint: bytes | None = msgspec.field(default=None, name="image")
    """The key under which the memory of the processes is kept, if it is."""
    parent: bytes | None = None
    """The snapshot that this one was made from. Only a hint for caches: it may be gone."""
    permissions: Permissions = Permissions()
    disk: str = ""
    """For a remote driver, `vendor:id` of the vendor's snapshot. It stands in for `system`."""
    base_image: BaseImage | None = None


_encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Snapshot).decode


def encode(record: Record) -> bytes:
    """A snapshot that format 1 could hold keeps its bytes, and so its id."""
    if isinstance(record, Snapshot):
        origin = record.origin
        if origin.tree is not EMPTY_DIRECTORY:
            origin = replace(origin, tree=stored_form(origin.tree))
        record = replace(record, origin=origin, system=record.system and stored_form(record.system))
        if record.workspace is not EMPTY_DIRECTORY:  # The encoder omits a default by its identity.
            record = replace(record, workspace=stored_form(record.workspace))
    return _encode(record)


def refuse_base_image(snapshot: Snapshot) -> Snapshot:
    """For a driver that cannot run images. The files would be wrong if they lay over the host."""
    if image := snapshot.base_image:
        raise ForkbackError(
            f"This step is based on the container image {(image.reference or image.digest)[:200]!r}"
            ", which only the linux driver can run. On Linux, give --driver linux."
        )
    return snapshot

"""How a pulled snapshot looks here: at this machine's paths, and with no rights of its own."""

import os
import re
import stat
import time
from collections.abc import Collection

from msgspec.structs import replace

from forkback.errors import UsageError
from forkback.repo.core import Core
from forkback.snapshot.checkpoints import Checkpoints
from forkback.snapshot.snapshot import ProcessRecord, Snapshot
from forkback.snapshot.system import as_on_host, plant
from forkback.snapshot.tree import EMPTY, EMPTY_DIRECTORY, Entry, TreeEditor
from forkback.trace.permissions import Access, Permissions

WITHHELD = b"untrusted"
"""A view names this key in place of a checkpoint that it may not use. It is never stored."""


def exceeds_defaults(permissions: Permissions) -> bool:
    """Whether they pass in variables, or open credentials or hosts that are not public."""
    try:
        Permissions().narrowed(permissions)
    except UsageError:
        return True
    return permissions.allow_unenforced


class Mover:
    """Makes the views of pulled snapshots. Whoever uses it holds a pin."""

    def __init__(self, core: Core, *, trust: bool) -> None:
        self._store = core.store
        self._here = core.workspace.origin(EMPTY_DIRECTORY, time.time())
        self._trust = trust

    def view(self, recorded: Snapshot, known: Collection[bytes]) -> Snapshot:
        """Make a view. It keeps its parent only if that is `known` to be a snapshot."""
        here, there = self._here, recorded.origin
        paths = _Paths({there.home: here.home, there.path: here.path})
        # An image's paths are the same on every machine.
        inner = _Paths({}) if recorded.base_image else paths
        with self._store.edit() as editor:
            view = replace(
                recorded,
                system=recorded.system if recorded.base_image else self._system(editor, recorded),
                origin=replace(
                    there, path=here.path, home=here.home, time=min(there.time, here.time)
                ),
                processes=tuple(self._process(editor, inner, each) for each in recorded.processes),
                parent=recorded.parent if recorded.parent in known else None,
                permissions=paths.permissions(recorded.permissions),
            )
        checkpoints = Checkpoints(self._store)
        if (
            view.checkpoint
            and view.checkpoint not in checkpoints
            and not checkpoints.why_lost(view.checkpoint)
        ):
            checkpoints.mark_lost(
                view.checkpoint, "a push carries only the memory of the newest step"
            )
        if self._trust:
            return view
        if view.checkpoint:
            # CRIU restores with capabilities, and gives a process any that its checkpoint names.
            checkpoints.mark_lost(WITHHELD, "the branch was pulled without --trust")
        permissions = replace(view.permissions.within(Permissions()), allow_unenforced=False)
        return replace(
            view, checkpoint=view.checkpoint and WITHHELD, permissions=permissions, disk=""
        )

    def _process(
        self, editor: TreeEditor, paths: "_Paths", process: ProcessRecord
    ) -> ProcessRecord:
        return replace(
            process,
            argv=tuple(map(paths.moved, process.argv)),
            cwd=paths.moved(process.cwd),
            executable=paths.moved(process.executable),
            environment=editor.batch.put(paths.moved(editor.batch.get(process.environment))),
            log=paths.moved(process.log),
            root=paths.moved(process.root),
        )

    def _system(self, editor: TreeEditor, recorded: Snapshot) -> Entry | None:
        """Writes to home follow it, and the workspace's old path becomes a link to its new one.

        Scripts, virtual environments, checkpoints and the conversation all name the old path.
        """
        here, there, system = self._here, recorded.origin, recorded.system
        written = editor.find(system, there.home[1:]) if there.home[1:] else None
        if system and written and written.is_dir and here.home[1:] and here.home != there.home:
            system = editor.edit_paths(system, {there.home[1:]: None})
            for name, entry in editor.listing(written.content).items():
                system = plant(editor, system, b"/", (here.home + b"/" + name)[1:], entry)
        if there.path in (b"", here.path):
            return system
        if system and editor.find(system, here.path[1:]):  # An earlier pull put a link here.
            system = _uproot(editor, system, here.path[1:])
        parent = os.path.dirname(there.path)
        is_apart = not any(
            os.path.commonpath((there.path, each)) == there.path for each in (here.path, here.home)
        ) and not there.path.startswith(here.path + b"/")
        if is_apart and os.path.realpath(parent) == parent:
            link = Entry(stat.S_IFLNK | 0o777, here.path, uid=os.geteuid(), gid=os.getegid())
            return plant(editor, system or as_on_host(b"/"), b"/", there.path[1:], link)
        return system


class _Paths:
    def __init__(self, moves: dict[bytes, bytes]) -> None:
        self._moves = {old: new for old, new in moves.items() if old[1:]}
        olds = b"|".join(map(re.escape, sorted(self._moves, key=len, reverse=True))) or b"(?!)"
        self._pattern = re.compile(rb"(?<![\w./-])(?:%s)(?![\w.-])" % olds)

    def moved(self, text: bytes) -> bytes:
        return self._pattern.sub(lambda found: self._moves[found[0]], text)

    def permissions(self, given: Permissions) -> Permissions:
        def move(path: str) -> str:
            found = self._pattern.match(os.fsencode(path))
            moved = self._moves[found[0]] + found.string[found.end() :] if found else path
            return os.path.realpath(os.fsdecode(moved))

        return replace(given, **{a.name: [*map(move, getattr(given, a.name))] for a in Access})


def _uproot(editor: TreeEditor, root: Entry, path: bytes) -> Entry:
    """Remove a path, with the directories above it that held nothing else."""
    name, _, rest = path.partition(b"/")
    child = editor.child(root, name)
    left = _uproot(editor, child, rest) if child and rest else None
    kept = left if left and left.content != EMPTY else None
    return replace(root, content=editor.edit(root.content, {name: kept}))

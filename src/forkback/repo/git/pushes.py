"""Noticing a write to one of the host's Git repositories, which a sandbox keeps to itself."""

import os
from collections.abc import Iterator

from forkback.notices import Notice, Notices
from forkback.repo.report import listed
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry, Trees, node_of

_REFS = (b"refs", b"packed-refs", b"reftable")


def kept_in_branch(store: Store, before: bytes, after: bytes) -> Notices:
    """`git push` to a path on this machine prints success, and leaves the host's copy as it was."""
    if before == after:
        return ()
    old, new = (store.snapshot(each).system for each in (before, after))
    if not (places := list(_written(store.trees, b"", old, new))):
        return ()
    text = (
        f"The write to the Git repository {listed(places)} stayed in the branch, and the one on "
        "this machine is unchanged. Bring the commits out with `forkback apply --commits`, and "
        "push from the workspace."
    )
    return (Notice("git-write-in-branch", text),)


def _written(trees: Trees, path: bytes, old: Entry | None, new: Entry | None) -> Iterator[bytes]:
    """Only directories that the host has are entered, so a large install costs next to nothing."""
    for name, was, now in trees.differing(node_of(old), node_of(new)):
        if name in _REFS and all(os.path.exists(path + part) for part in (b"/HEAD", b"/objects")):
            yield path
            return
        if now and now.is_dir and os.path.isdir(place := b"%s/%s" % (path, name)):
            yield from _written(trees, place, was, now)

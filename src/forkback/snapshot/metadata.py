"""Compares and merges extended attributes and hard links, which the content merge passes over."""

from collections import defaultdict

from msgspec.structs import replace

from forkback.snapshot import hardlinks
from forkback.snapshot.tree import Entry, TreeEditor, Trees, Xattrs


def metadata_changes(trees: Trees, old: Entry, new: Entry) -> list[bytes]:
    """The paths whose attributes or other names changed, while their content and mode did not."""
    return [
        path
        for path, was, now in trees.changes(old, new)
        if was and now and was.mode == now.mode and (was.is_dir or was.content == now.content)
        if (was.xattrs, was.hard_link) != (now.xattrs, now.hard_link)
    ]


def merge_metadata(
    editor: TreeEditor, base: Entry, ours: Entry, theirs: Entry, merged: Entry
) -> tuple[Entry, list[bytes]]:
    """Finish a merge of contents. Also return the paths where both sides set one attribute."""
    edits, conflicts = {}, []
    for path, was, now in editor.changes(base, theirs):
        if not (was and now):
            continue
        own, result = editor.find(ours, path), editor.find(merged, path)
        if own and result and len({(e.is_dir, e.is_file) for e in (own, now, result)}) == 1:
            xattrs, has_conflict = _merge_xattrs(was.xattrs, own.xattrs, now.xattrs)
            if has_conflict:
                conflicts.append(path)
            if xattrs != result.xattrs:
                edits[path] = replace(result, xattrs=xattrs)
    return _merge_links(editor, base, ours, theirs, editor.edit_paths(merged, edits)), conflicts


def _merge_xattrs(base: Xattrs, ours: Xattrs, theirs: Xattrs) -> tuple[Xattrs, bool]:
    """A new value wins over a removal, as a sandbox drops the attributes that it cannot hold."""
    before, merged, other = dict(base), dict(ours), dict(theirs)
    has_conflict = False
    for name in before.keys() | other.keys():
        was, own, now = before.get(name), merged.get(name), other.get(name)
        if now is None:
            if own == was:
                del merged[name]
        elif now != was:
            if own in (was, None):
                merged[name] = now
            elif own != now:
                has_conflict = True
    return tuple(sorted(merged.items())), has_conflict


def _merge_links(
    editor: TreeEditor, base: Entry, ours: Entry, theirs: Entry, merged: Entry
) -> Entry:
    """Each path follows their links if they changed its links, and ours otherwise.

    Only names that the merge left equal are linked, so no link ever decides a file's content.
    """
    their_changes = sorted(hardlinks.changes(editor, base, theirs))
    if not their_changes and not any(hardlinks.changes(editor, ours, merged)):
        return merged
    own = _tags(editor, ours)
    chosen = dict.fromkeys(_tags(editor, merged), b"") | own
    joined: dict[bytes, bytes] = {}
    for path, was, now in their_changes:
        old_tag, new_tag = (entry.hard_link if entry else b"" for entry in (was, now))
        if own.get(path, b"") == old_tag:
            chosen[path] = new_tag
        elif path in own and new_tag not in (b"", old_tag):
            # Both sides changed this file's names, and it keeps the names from both.
            joined.setdefault(new_tag, own[path])
    files = defaultdict(list)
    for path, tag in chosen.items():
        files[joined.get(tag, tag) or path].append(path)
    return hardlinks.link(editor, merged, files.values())


def _tags(trees: Trees, root: Entry) -> dict[bytes, bytes]:
    return {path: new.hard_link for path, _, new in hardlinks.changes(trees, None, root) if new}

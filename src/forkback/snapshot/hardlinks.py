"""Hard links in a tree: the names of one file are entries that are equal and have a tag.

A tag is made from the paths of all the names, so equal directories get equal trees, and adding or
removing one name changes every name's entry. Whoever writes the difference of two trees therefore
meets each group whole. Readers never rely on a tag alone, so a wrong one cannot change any content.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from hashlib import sha256

from msgspec.structs import replace

from forkback.snapshot.tree import Change, Entry, TreeEditor, Trees, join, node_of

TAG_SIZE = 17


def tag(paths: Collection[bytes]) -> bytes:
    """A hash of the paths, and then a byte that counts them, up to 255."""
    digest = sha256(b"\0".join(sorted(paths))).digest()
    return digest[: TAG_SIZE - 1] + bytes([min(len(paths), 255)])


def name_count(entry: Entry) -> int:
    return entry.hard_link[-1]


def changes(
    trees: Trees, old: Entry | None, new: Entry | None, path: bytes = b""
) -> Iterator[Change]:
    """The entries that differ and have a tag on either side. It skips directories with none."""
    for name, was, now in trees.differing(node_of(old), node_of(new)):
        if (was and was.hard_link) or (now and now.hard_link):
            yield Change(join(path, name), was, now)
        if (was and was.has_hard_links) or (now and now.has_hard_links):
            yield from changes(trees, was, now, join(path, name))


def groups(trees: Trees, root: Entry) -> dict[Entry, list[bytes]]:
    """The paths of each file that has several."""
    found = defaultdict(list)
    for path, _, entry in changes(trees, None, root):
        assert entry
        found[entry].append(path)
    return dict(found)


def link(
    editor: TreeEditor, root: Entry, files: Iterable[Iterable[bytes]], prefix: bytes = b""
) -> Entry:
    """A tree in which each list of paths names one file, and shares it with no other path.

    Names that differ in content, mode or attributes stay apart. `prefix` is where the tree lies in
    a larger one, within which its tags must be unique.
    """
    edits: dict[bytes, Entry] = {}
    for paths in files:
        versions: dict[object, dict[bytes, Entry]] = defaultdict(dict)
        for path in paths:
            if (entry := editor.find(root, path)) and not entry.is_dir:
                versions[entry.mode, entry.content, entry.xattrs][path] = entry
        for names in versions.values():
            newest = max(names.values(), key=lambda entry: entry.mtime)
            new_tag = tag([join(prefix, path) for path in names]) if len(names) > 1 else b""
            shared = replace(newest, hard_link=new_tag)
            edits |= {path: shared for path, entry in names.items() if entry != shared}
    return editor.edit_paths(root, edits)

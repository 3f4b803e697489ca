"""Giving a subagent a branch of its own, and bringing its work back."""

from collections.abc import Mapping
from functools import partial

from forkback.agent.conversation import Conversation
from forkback.errors import ConflictError
from forkback.notices import Notices
from forkback.repo.merge import merge
from forkback.snapshot import lines
from forkback.trace.commit import Commit
from forkback.trace.conversation import Updated

Files = Mapping[str, bytes]


async def merge_back(
    home: Conversation, head: Commit, label: str, base: Files, theirs: Files
) -> Notices:
    """Merge all or nothing, and return the notices, which the caller must pass on.

    `base` and `theirs` are the files that are kept in the trace.
    """
    notices: Notices = ()
    async with home.changing:
        files = _merged_files(base, home.state.files, theirs)
        if home.writer.sandbox:
            sides = (home.core, home.writer, head, label)
            notices = (await home.write(partial(merge, *sides, logged=False), slow=True)).notices
        if files:
            await home.write(partial(home.record, Updated(files=files)))
    return notices


def _merged_files(base: Files, ours: Files, theirs: Files) -> dict[str, bytes | None]:
    changes, clashes = {}, []
    for path in sorted({*base, *theirs}):
        old, own, new = base.get(path), ours.get(path), theirs.get(path)
        if new in (old, own):
            continue
        if own == old:
            changes[path] = new
        elif old and own and new and (both := lines.merge(old, own, new)) is not None:
            changes[path] = both
        else:
            clashes.append(path)
    if clashes:
        raise ConflictError("Both sides changed the same lines.", clashes)
    return changes

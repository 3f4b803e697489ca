"""Bringing the work of a subagent back to its parent's branch."""

from collections.abc import Mapping
from functools import partial

from forkback.agent.conversation import Conversation
from forkback.agent.folds import Folds
from forkback.errors import ConflictError
from forkback.notices import Notices
from forkback.repo.merge import merge
from forkback.snapshot import lines
from forkback.threads import in_thread
from forkback.trace.commit import Commit
from forkback.trace.conversation import Updated

Files = Mapping[str, bytes]


async def merge_back(home: Conversation, head: Commit, label: str, since: str | None) -> Notices:
    """Merge all or nothing, and return the notices, which the caller must pass on.

    `since` is the last of the subagent's commits that was merged, if any.
    """
    folds = Folds(home.branch.repo, {})
    theirs = await in_thread(folds.state_at, head)
    base = await in_thread(folds.state_at, home.core.resolve(since or theirs.root))
    notices: Notices = ()
    async with home.changing:
        files = _merged_files(base.files, home.state.files, theirs.files)
        if home.writer.sandbox:
            work = partial(merge, home.core, head, home.writer, label=label, logged=False)
            notices = (await home.write(work, slow=True)).notices
        if files:
            await home.write(partial(home.record, Updated(files=files)))
    return notices


def _merged_files(base: Files, ours: Files, theirs: Files) -> dict[str, bytes | None]:
    """Merge the files that are kept in the trace, as opposed to those in a sandbox."""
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

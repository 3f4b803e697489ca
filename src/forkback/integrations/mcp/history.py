"""The tools with which an MCP agent reads and moves its own branches."""

import os
from itertools import islice
from typing import Annotated

from pydantic import Field

from forkback.agent.tools import ToolError
from forkback.notices import shortened
from forkback.repo.changes import changes, sizes
from forkback.repo.repo import Branch, core_of
from forkback.repo.report import listed, readable
from forkback.repo.steps import warning
from forkback.trace.permissions import Access, Permissions

_LINE_CHARS = 200
_PATCH_BYTES = 60_000
_FILE_BYTES = 4_000_000


class Family:
    """The served branch and the forks named below it, which are kept within its permissions."""

    def __init__(self, served: Branch) -> None:
        self.served = served

    def member(self, name: str | None) -> Branch:
        served = self.served
        if not name or name == served.name:
            return served
        branch = Branch(served.repo, self._below(name))
        if not core_of(served.repo).exists(branch.name):
            raise ToolError(f"You have no branch {name!r}. Make it with fork, or omit `branch`.")
        if narrower := self._narrower(branch.permissions):
            branch.restrict(narrower)
        return branch

    def log(self, branch: Branch, limit: Annotated[int, Field(ge=1, le=1000)] = 20) -> str:
        """List the latest steps with their ids, newest first."""
        lines = []
        for step in islice(core_of(branch).history.steps(branch.head), limit):
            mark = f" [{word}]" if (word := warning(step)) else ""
            summary = " ".join(step.event.summary().split())
            lines.append(f"{step.short_id}{mark} {shortened(summary, _LINE_CHARS)}")
        return "\n".join(lines)

    def diff(self, branch: Branch, since: str | None = None, path: str = ".") -> str:
        """Show a patch of the changes under `path` that the user has yet to apply.

        With `since`, an id from log, it shows those made after that step.
        """
        repo, permissions = branch.repo, branch.permissions
        path = os.path.relpath(os.path.join(branch.workdir, path), branch.workdir)
        top = os.path.normpath(os.path.join(repo.workspace, path))
        sections, left_out, room = [], [], _PATCH_BYTES
        with changes(core_of(repo), since or branch, branch if since else None) as found:
            notices: list[str] = list(found.skipped())
            for change in found:
                name = os.fsdecode(change.path)
                whole = os.path.join(repo.workspace, name)
                hidden = permissions.access(whole) == Access.hidden
                if hidden or os.path.commonpath([top, whole]) != top:
                    continue
                huge = max(sizes(change)) > _FILE_BYTES
                if huge or len(section := found.patch(change)) > room:
                    left_out.append(name)
                else:
                    sections.append(section)
                    room -= len(section)
        if left_out:
            notices.append(f"No room for {listed(left_out)}. Give a `path`, or read the file.")
        shown = readable(b"".join(sections)) or "No changes." * (not left_out)
        return "\n".join([shown, *notices]).strip("\n")

    def fork(self, branch: Branch, name: str, at: str | None = None) -> str:
        """Make a branch with the files and running processes of this one, or of the step `at`."""
        repo, start = branch.repo, at or branch
        held = core_of(repo).snapshot(repo.resolve(start)).permissions
        made = repo.fork(start, self._below(name), permissions=self._narrower(held))
        return "\n".join([f'Made the fork. Pass branch="{made.name}" to use it.', *made.notices])

    def revert(self, branch: Branch, to: str) -> str:
        """Put the files and processes back as they were after the step `to`, an id from log."""
        left = branch.head.short_id
        report = branch.revert(to)
        return "\n".join([report.summary, *report.notices, f"A revert to {left} takes this back."])

    def sync(self, branch: Branch) -> str:
        """Bring in what the user has edited in their own copy of the project."""
        report = branch.sync()
        paths = [listed(report.paths)] if report.paths else []
        return "\n".join([report.summary, *paths, *report.notices])

    def _below(self, name: str) -> str:
        prefix = f"{self.served.name}/"
        return prefix + name.removeprefix(prefix)

    def _narrower(self, held: Permissions) -> Permissions | None:
        allowed = held.within(self.served.permissions)
        return None if allowed == held else allowed

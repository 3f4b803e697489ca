"""Steps as the updates that an editor draws."""

import os
import re
from collections.abc import Iterator
from typing import Any

from acp import schema

from forkback.agent.transcript import storable
from forkback.backends.text import decode
from forkback.integrations.acp.content import to_block
from forkback.repo.changes import changes, sizes
from forkback.repo.repo import Repo, Revision, core_of
from forkback.repo.report import listed, readable
from forkback.repo.steps import remarks
from forkback.snapshot.tree import Entry
from forkback.trace.commit import Commit
from forkback.trace.conversation import (
    Compacted,
    Interrupt,
    ModelSaid,
    Paused,
    ToolOutcome,
    UserSaid,
    describe_call,
)
from forkback.trace.messages import Attachment, Text

Namespace = tuple[str, ...]
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("ls", "read_file", "list_processes", "read_process"), "read"),
    **dict.fromkeys(("glob", "grep"), "search"),
    **dict.fromkeys(("write_file", "edit_file"), "edit"),
    **dict.fromkeys(("execute", "start_process", "write_process", "stop_process"), "execute"),
    **dict.fromkeys(("write_todos", "task"), "think"),
    "delete": "delete",
}
_TITLE_CHARS = 200
_DIFF_FILES, _DIFF_BYTES = 100, 2_000_000


class View:
    """`root` is the workspace as the editor spells it."""

    def __init__(self, repo: Repo, root: str) -> None:
        self._repo = repo
        self._root = root
        self._open: dict[tuple[Namespace, str], str] = {}
        """The editor's id for each unfinished call. A model's own ids may repeat."""
        self._waiting: dict[str, str] = {}

    def step(
        self, commit: Commit, within: Namespace = (), agent: str = "", *, replayed: bool = False
    ) -> Iterator[Any]:
        """The words of a live conversation are left out, as the editor has them already."""
        match event := commit.event:
            case UserSaid(by="user") if replayed:
                for part in event.message.parts:
                    yield schema.UserMessageChunk(content=to_block(part))
            case ModelSaid():
                if replayed and event.message.text:
                    yield words(event.message.text)
                if not replayed:
                    yield from map(notice, event.notices)
                for call in event.message.tool_calls:
                    key = self._open[within, call.id] = f"{commit.short_id}-{call.id}"
                    about = self._about(call.name, call.args, agent if within else None)
                    yield schema.ToolCallStart(tool_call_id=key, status="in_progress", **about)
            case Paused() if (within, event.call_id) in self._open:
                for each in event.interrupts:  # A subagent's call pauses before its parent's does.
                    self._waiting.setdefault(each.id, self._open[within, event.call_id])
            case ToolOutcome() if (within, event.message.call_id) in self._open:
                yield self._finished(self._open.pop((within, event.message.call_id)), commit, event)
                if not within and (todos := dict(event.updates).get("todos")) is not None:
                    entries = [schema.PlanEntry(priority="medium", **todo) for todo in todos]
                    yield schema.AgentPlanUpdate(entries=entries)
            case Compacted():
                yield notice("Older messages were summarised for the model.")
            case _ if not replayed:
                yield from map(notice, remarks(commit))

    def unfinished(self) -> Iterator[Any]:
        """Mark the open calls as failed, or the editor would show them running for ever."""
        while self._open:
            yield schema.ToolCallProgress(tool_call_id=self._open.popitem()[1], status="failed")

    def question(self, asked: Interrupt) -> schema.ToolCallUpdate:
        args, content = asked.args, [text(asked.description)] if asked.description else []
        path, old = args.get("file_path"), args.get("old_string")
        new = args.get("new_string", args.get("content"))
        if _KINDS.get(asked.name) == "edit" and isinstance(path, str) and isinstance(new, str):
            content.append(self._diff(path, old if isinstance(old, str) else None, new))
        return schema.ToolCallUpdate(
            tool_call_id=self._waiting.pop(asked.id, asked.id),
            status="pending",
            content=content,
            **self._about(asked.name, args, asked.subagent),
        )

    def diffs(self, first: Revision, second: Revision | None = None) -> tuple[int, list[Any]]:
        """How many files `Repo.diff` would show, and the content that shows them."""
        content: list[Any] = []
        left_out, room = [], _DIFF_BYTES
        with changes(core_of(self._repo), first, second) as found:
            files = {change.path: change for change in found}
            for path, change in files.items():
                size = sum(sizes(change))
                fits = size <= room and len(content) < _DIFF_FILES
                old, new = map(self._text, (change.old, change.new)) if fits else (None, None)
                if old is None or new is None or old == new:
                    left_out.append(path)
                else:
                    content.append(self._diff(readable(path), old if change.old else None, new))
                    room -= size
        if removed := [path for path, change in files.items() if not change.new]:
            content.append(text(f"Removed: {listed(removed)}."))
        if left_out := [path for path in left_out if files[path].new]:
            content.append(text(f"Changed, and not shown: {listed(left_out)}."))
        return len(files), content

    def _finished(self, key: str, commit: Commit, event: ToolOutcome) -> schema.ToolCallProgress:
        result = event.message
        diffs = self.diffs(commit.parents[0], commit)[1] if event.actions else []
        said = [] if diffs and _KINDS.get(result.name) == "edit" else map(_output, result.parts)
        return schema.ToolCallProgress(
            tool_call_id=key,
            status="failed" if result.is_error else "completed",
            content=[*said, *diffs, *map(text, remarks(commit))],
        )

    def _about(self, name: str, args: dict[str, Any] | str, subagent: str | None) -> dict[str, Any]:
        title = name if name == "write_todos" else " ".join(describe_call(name, args).split())
        path = args.get("file_path") if isinstance(args, dict) and name in _KINDS else None
        places = [os.path.join(self._root, path)] if isinstance(path, str) else []
        return {
            "title": (f"{subagent}: {title}" if subagent else title)[:_TITLE_CHARS],
            "kind": _KINDS.get(name, "other"),
            "raw_input": args,
            "locations": [schema.ToolCallLocation(path=place) for place in places],
        }

    def _diff(self, path: str, old: str | None, new: str) -> schema.FileEditToolCallContent:
        path = os.path.join(self._root, path)
        return schema.FileEditToolCallContent(path=path, old_text=old, new_text=new)

    def _text(self, entry: Entry | None) -> str | None:
        """The text of a file. It is empty if there is none, and None for anything but text."""
        if not (entry and entry.is_file):
            return None if entry else ""
        document = decode(core_of(self._repo).store.objects.content(entry.content, entry.size))
        return document.plain if document else None


def words(said: str) -> schema.AgentMessageChunk:
    return schema.AgentMessageChunk(content=to_block(said))


def notice(said: str) -> schema.AgentMessageChunk:
    """Forkback's own words, set apart from the model's."""
    return words("\n\n> " + storable(said).replace("\n", "  \n> ") + "\n\n")


def text(said: str) -> Any:
    return schema.ContentToolCallContent(content=to_block(said))


def _output(part: Text | Attachment) -> Any:
    """Editors render Markdown, and a tool's output must stay text."""
    if isinstance(part, Attachment):
        return schema.ContentToolCallContent(content=to_block(part))
    fence = "`" * max(3, max(map(len, re.findall("`+", part.text)), default=0) + 1)
    return text(f"{fence}\n{part.text}\n{fence}")

"""An agent's own transcript as of any step.

Each event holds the lines that are new since the last. But an agent writes a step's lines only
after the hook that reports it, so they are found in the commits that followed the step.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import PurePosixPath

from forkback.trace.commit import Commit
from forkback.trace.history import History
from forkback.trace.wrapped import Called, Changed, Prompted, Replied, TranscriptChange, Wrapped
from forkback.wrap.adapters.protocol import Adapter, Entry, Json, Saved
from forkback.wrap.hooks import read_object

MISSHAPEN = (LookupError, TypeError, AttributeError, ValueError)
"""What an adapter raises for lines that are not as it knows them."""

_COMMITS_AHEAD = 300


def is_transcript(adapter: Adapter, path: str) -> bool:
    parts = path.split("/")
    return (
        len(parts) == len(adapter.transcripts.split("/"))
        and PurePosixPath(path).match(adapter.transcripts)
        and path.isprintable()
        and ".." not in parts
        and not parts[-1].startswith("-")  # Its name becomes an argument of the agent.
    )


def entry_of(adapter: Adapter, line: Json) -> Entry:
    with suppress(*MISSHAPEN):
        entry = adapter.read_entry(line)
        texts = (entry.turn, entry.call_id, entry.name, entry.text)
        if all(isinstance(text, str) for text in texts) and isinstance(entry.args, dict | None):
            return entry
    return Entry()


def change(old: Saved | None, new: Saved) -> TranscriptChange:
    kept = len(before := old.lines if old else [])
    if new.lines[:kept] != before:
        pairs = zip(before, new.lines, strict=False)
        kept = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return TranscriptChange(new.path, kept, tuple(new.lines[kept:]))


class Conversation:
    """What one agent has recorded on the way to a commit."""

    def __init__(self, history: History, head: Commit, adapter: Adapter) -> None:
        self._history = history
        self._adapter = adapter
        self._last: Commit | None = None
        self.steps: list[Wrapped] = []
        """Those of the latest transcript, oldest first."""
        self.recorded: Saved | None = None
        self._length_at_step = 0
        for commit in reversed(list(history.ancestry(head))):
            if event := self._own(commit):
                self._last = commit
                self._add(event)

    def to_resume(self) -> Saved | None:
        """The transcript that ends with the last step, and holds nothing of any later one."""
        if not (self.recorded and is_transcript(self._adapter, self.recorded.path)):
            return None
        texts = self._with_sequel(self.recorded)
        lines = [read_object(text) for text in texts]
        entries = list(self._with_turns(lines))
        length = len(self.recorded.lines)
        if self.steps and isinstance(self.steps[-1], Prompted | Called):
            length = self._length_at_step  # What the model began after it never became a step.
        end = max(length, self._end_of_last_step(entries))

        stepped = {step.call_id for step in self.steps if isinstance(step, Called)}
        results = [(n, each.call_id) for n, each in enumerate(entries) if each.kind == "result"]
        finished = {key for n, key in results if n < length or (n < end and key in stepped)}
        unwritten = self._unwritten(finished)
        wanted = finished | {"", *(call.call_id for call in unwritten)}
        kept = [n for n in range(end) if lines[n] and entries[n].call_id in wanted]
        if not any(entries[n].kind == "prompt" for n in kept):
            return None

        begun = {entries[n].call_id for n in kept if entries[n].kind == "call"}
        whole = [lines[n] for n in kept]
        for call in unwritten:
            whole += self._adapter.lines_for(call, whole, has_call=call.call_id in begun)
        # A line that is unchanged keeps its text, so that the next step need not store it again.
        originals = {_encoded(lines[n]): texts[n] for n in kept}
        keys = map(_encoded, self._adapter.mended(whole))
        return Saved(self.recorded.path, [originals.get(key, key) for key in keys])

    def _own(self, commit: Commit) -> Wrapped | None:
        event = commit.event
        return event if isinstance(event, Wrapped) and event.agent == self._adapter.name else None

    def _add(self, event: Wrapped) -> None:
        if news := event.transcript:
            if not self.recorded or _name(self.recorded.path) != _name(news.path):
                self.steps = []
            lines = self.recorded.lines if self.recorded else []
            lines[news.kept :] = news.added
            self.recorded = Saved(news.path, lines)
        if event.is_step:
            self.steps.append(event)
            self._length_at_step = len(self.recorded.lines) if self.recorded else 0

    def _with_sequel(self, recorded: Saved) -> list[str]:
        """The recorded lines, and those that the agent went on to write when it was first here."""
        assert self._last
        lines, parent = list(recorded.lines), self._last.id
        for commit, _ in self._history.stored_after(self._history.position(parent), _COMMITS_AHEAD):
            if commit.parents[:1] != (parent,):
                continue
            parent, event = commit.id, self._own(commit)
            if event and (news := event.transcript):
                if news.kept != len(lines) or _name(news.path) != _name(recorded.path):
                    break
                lines += news.added
        return lines

    def _with_turns(self, lines: list[Json]) -> Iterator[Entry]:
        turn = ""
        for line in lines:
            entry = entry_of(self._adapter, line)
            turn = entry.turn or turn
            yield entry._replace(turn=turn)

    def _end_of_last_step(self, entries: list[Entry]) -> int:
        """Where the model's next words or the next turn begin, or 0 if the step is not there."""
        if not self.steps:
            return 0
        step, ends_at = self.steps[-1], ("model", "call")
        if isinstance(step, Called):
            marks = [each.kind == "result" and each.call_id == step.call_id for each in entries]
        else:
            marks = [bool(step.turn) and each.turn == step.turn for each in entries]
        if True not in marks:
            return 0
        start = marks.index(True)
        is_reply = isinstance(step, Replied)
        for index in range(start + 1, len(entries)):
            entry = entries[index]
            if entry.turn != entries[start].turn or (entry.kind in ends_at and not is_reply):
                return index
            if entry.kind == "cut" and index >= self._length_at_step:
                return index
        return len(entries)

    def _unwritten(self, finished: set[str]) -> list[Called]:
        """The last steps, if they are calls whose results never reached the transcript."""
        calls = []
        for step in reversed(self.steps):
            if isinstance(step, Changed):
                continue
            if not isinstance(step, Called) or step.call_id in finished:
                break
            if not step.by_subagent:
                calls.append(step)
        return calls[::-1]


def _encoded(line: Json) -> str:
    return json.dumps(line, ensure_ascii=False, separators=(",", ":"))


def _name(path: str) -> str:
    return PurePosixPath(path).name

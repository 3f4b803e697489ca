"""A list to choose from with the arrow keys, which typing narrows."""

import asyncio
from collections.abc import Callable, Sequence

from rich.console import Group, RenderableType

from forkback.cli.chat.drawing import styled
from forkback.errors import ForkbackError
from forkback.threads import in_thread

_ROWS = 10


class Picker:
    def __init__(self, labels: Sequence[str], *, preselect: bool) -> None:
        self._labels = labels
        self._preselect = preselect
        self.narrow("")

    @property
    def chosen(self) -> int | None:
        return None if self._row is None else self._matches[self._row]

    def narrow(self, typed: str) -> None:
        """Without `preselect`, only the start of a label counts, so stray keys choose nothing."""
        words = typed.lower().split()
        self._matches = [
            index
            for index, label in enumerate(map(str.lower, self._labels))
            if (all(w in label for w in words) if self._preselect else label.startswith(typed))
        ]
        self._row = 0 if self._matches and (self._preselect or words) else None

    def move(self, rows: int) -> None:
        if self._matches:
            self._row = 0 if self._row is None else self._row + rows
            self._row = max(0, min(self._row, len(self._matches) - 1))

    def picture(self) -> RenderableType:
        top = max(0, min((self._row or 0) - _ROWS // 2, len(self._matches) - _ROWS))
        lines = [
            styled(f"> {self._labels[index]}", "bold cyan")
            if index == self.chosen
            else styled(f"  {self._labels[index]}")
            for index in self._matches[top : top + _ROWS]
        ]
        if len(self._matches) > _ROWS or not lines:
            lines.append(styled(f"  {len(self._matches):,} to choose from", "dim"))
        for line in lines:
            line.no_wrap, line.overflow = True, "ellipsis"
        return Group(*lines)


class Previews:
    """Each is made once, in a thread, so that a large diff never holds up the keys."""

    def __init__(self, make: Callable[[int], RenderableType], on_made: Callable[[], None]) -> None:
        self._make = make
        self._on_made = on_made
        self._tasks: dict[int, asyncio.Task[RenderableType]] = {}

    def of(self, index: int) -> RenderableType:
        if index not in self._tasks:
            self._tasks[index] = asyncio.create_task(self._made(index))
        return self._tasks[index].result() if self._tasks[index].done() else Group()

    async def _made(self, index: int) -> RenderableType:
        try:
            return await in_thread(self._make, index)
        except ForkbackError as error:
            return styled(str(error), "red")
        finally:
            self._on_made()

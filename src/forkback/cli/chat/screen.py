"""The terminal: what is finished scrolls away above what is under way, the input and the status.

The input stays live all the time, so anything on the event loop can print while the person types.
"""

import asyncio
import io
import signal
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TypeVar

from prompt_toolkit import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import Completer
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import ConditionalKeyBindings, KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output
from rich.console import Group, RenderableType
from rich.rule import Rule

from forkback.cli.chat.drawing import Clipped, draw, styled
from forkback.cli.chat.layout import Picture, layout
from forkback.cli.chat.picker import Picker, Previews
from forkback.notices import Notice

T = TypeVar("T")
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_TYPING_PAUSE = 1.0
_ROWS_OF_A_PICKER = 21
"""Its question, its list, the input and the status."""


class Interrupted(Exception):
    """The person pressed Esc, which ends what they asked for last."""


class Screen:
    def __init__(self, history: History, status: Picture, on_line: Callable[[str], None]) -> None:
        self.picker: Picker | None = None
        self.pictures: list[Picture] = []
        """What is under way. Each is drawn anew for every frame."""
        self._status = status
        self._on_line = on_line
        self._unprinted: deque[RenderableType] = deque()
        self._work: asyncio.Task[Any] | None = None
        self._question = ""
        self._previews: Previews | None = None
        self._answered: asyncio.Future[str | None] | None = None
        self._last_key = 0.0
        self._draft = Buffer(history=history, complete_while_typing=True)
        self._draft.on_text_changed += self._typing
        self._answer = Buffer(on_text_changed=self._narrow)
        self._app = self._application()

    async def run(self, completer: Completer, keys: KeyBindings) -> None:
        """Run until the person leaves. Whatever else prints meanwhile is shown above the input."""
        self._draft.completer = completer
        self._app.key_bindings = ConditionalKeyBindings(keys, ~is_searching)
        for each in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(each, self.leave)
        stray = _StrayOutput(self)
        with redirect_stdout(stray), redirect_stderr(stray), suppress(EOFError):
            await self._app.run_async(set_exception_handler=False)

    def leave(self) -> None:
        if self._app.is_running and not self._app.is_done:
            self._app.exit()

    def show(self, *pictures: RenderableType) -> None:
        """Print above the live rows, where it stays. Any thread may call this."""
        self._unprinted.extend(pictures)
        self.refresh()

    def clear(self) -> None:
        self.flush()
        self._app.renderer.clear()

    def say(self, text: str, style: str = "") -> None:
        self.show(styled(text, style))

    def warn(self, notices: Sequence[str]) -> None:
        for notice in notices:
            is_good_news = isinstance(notice, Notice) and notice.code == "processes-restored"
            self.say(notice, "dim" if is_good_news else "yellow")

    def refresh(self) -> None:
        self._app.invalidate()

    def flush(self) -> None:
        if self._unprinted:
            self._app.renderer.erase()
            while self._unprinted:
                lines = draw(self._unprinted.popleft(), self._app.output.get_size().columns)
                self._app.output.write_raw("".join(f"{line}\r\n" for line in lines))
            self._app.output.flush()

    @contextmanager
    def showing(self, picture: Picture) -> Iterator[None]:
        self.pictures.append(picture)
        try:
            yield
        finally:
            self.pictures.remove(picture)
            self.refresh()

    @contextmanager
    def busy(self, doing: str) -> Iterator[None]:
        began = time.monotonic()

        def spinner() -> RenderableType:
            seconds = time.monotonic() - began
            mark = _SPINNER[int(seconds * 8) % len(_SPINNER)]
            return styled(
                f"{mark} {doing} {seconds:.0f}s{' · Esc interrupts' * bool(self._work)}", "cyan"
            )

        async def spin() -> None:
            while True:
                self.refresh()
                await asyncio.sleep(1 / 8)

        spinning = asyncio.create_task(spin())
        try:
            with self.showing(spinner):
                yield
        finally:
            spinning.cancel()

    async def interruptible(self, work: Coroutine[Any, Any, T]) -> T:
        """Raises `Interrupted` if the person cuts the work short."""
        self._work = task = asyncio.create_task(work)
        try:
            await asyncio.wait([task])
        finally:
            self._work = None
        if task.cancelled():
            raise Interrupted
        return task.result()

    def interrupt(self) -> bool:
        """Gives whether there was a question to leave or work to stop."""
        if self._answered and not self._answered.done():
            self._answered.set_result(None)
            return True
        return bool(self._work and (self._work.cancelling() or self._work.cancel()))

    @property
    def typed(self) -> str:
        return self._app.current_buffer.text

    def offer(self, text: str) -> None:
        """Put text in the input, before what is there."""
        self._draft.document = Document("\n".join(filter(None, [text, self._draft.text])))

    def submit(self) -> None:
        if not self._answered:
            if line := self._draft.text.strip():
                self._draft.reset(append_to_history=True)
                self._last_key = 0.0
                self._on_line(line)
        elif not self._answered.done() and (not self.picker or self.picker.chosen is not None):
            self._answered.set_result(self._answer.text)

    async def ask(self, question: str, text: str = "", picker: Picker | None = None) -> str | None:
        """Gives None for Esc. It waits for a pause in typing, so that no key answers by mistake."""
        while self._draft.text and time.monotonic() - self._last_key < _TYPING_PAUSE:
            await asyncio.sleep(0.1)
        if not self._app.is_running:
            return None
        self._answer.reset(Document(text))
        self._question, self.picker = question, picker
        self._answered = asyncio.Future()
        self._app.layout.focus(self._answer)
        self.refresh()
        try:
            return await self._answered
        finally:
            self._answered = self.picker = None
            self._app.layout.focus(self._draft)
            self.refresh()

    async def choose(
        self,
        question: str,
        labels: Sequence[str],
        *,
        preselect: bool = True,
        preview: Callable[[int], RenderableType] | None = None,
    ) -> int | None:
        """`preview` draws more of the row that is chosen. It may block."""
        picker = Picker(labels, preselect=preselect)
        self._previews = preview and Previews(preview, self.refresh)
        try:
            return None if await self.ask(question, picker=picker) is None else picker.chosen
        finally:
            self._previews = None

    def _typing(self, _: Buffer) -> None:
        self._last_key = time.monotonic()

    def _narrow(self, buffer: Buffer) -> None:
        if self.picker:
            self.picker.narrow(buffer.text)

    def _above(self) -> RenderableType:
        if not self._answered:
            return Group(*(picture() for picture in reversed(self.pictures)), Rule(style="dim"))
        choices = [self.picker.picture()] if self.picker else []
        if self._previews and self.picker and self.picker.chosen is not None:
            rows = min(max(self._app.output.get_size().rows - _ROWS_OF_A_PICKER, 4), 20)
            choices += [Rule(style="dim"), Clipped(self._previews.of(self.picker.chosen), rows)]
        return Group(styled(f"\n{self._question}", "bold"), *choices, Rule(style="cyan"))

    def _application(self) -> Application[None]:
        asking = Condition(lambda: self._answered is not None)
        output = create_output()
        if isinstance(output, Vt100_Output):
            output.enable_cpr = False  # Nothing here needs to know where the cursor is.
        app: Application[None] = Application(
            layout(self._above, self._draft, self._answer, asking, self._status),
            before_render=lambda _: self.flush(),
            erase_when_done=True,
            min_redraw_interval=0.03,
            output=output,
        )
        app.ttimeoutlen = app.timeoutlen = 0.05  # How long Esc waits to become part of Alt-Enter.
        return app


class _StrayOutput(io.StringIO):
    """Takes the place of the standard streams, for notices, warnings and what a tool prints."""

    def __init__(self, screen: Screen) -> None:
        super().__init__()
        self._screen = screen
        self._rest = ""

    def write(self, text: str) -> int:
        lines, ended, self._rest = (self._rest + text).rpartition("\n")
        if ended:
            self._screen.warn([lines.removeprefix("forkback: ")])
        return len(text)

"""A full-screen list of a branch's steps, with the diff of the one that is chosen."""

from collections.abc import Sequence
from functools import cache

from prompt_toolkit import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.formatted_text import ANSI
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.layout import BufferControl, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.layout.processors import BeforeInput
from rich.console import Console, Group, RenderableType

from forkback.cli.chat.picker import Picker
from forkback.cli.chat.steps import preview_of
from forkback.cli.terminal import one_line
from forkback.repo.repo import Branch
from forkback.repo.report import Report
from forkback.trace.commit import Commit

_QUESTION = "Rewind to just after which step? Type to search, or press Esc to stay. "
_MOVES = {"up": -1, "down": 1, "pageup": -10, "pagedown": 10}


def pick_and_rewind(branch: Branch) -> Report:
    if target := _pick(branch, branch.log()):
        return branch.revert(target)
    return Report(f"{branch.name} stays where it is.")


def _pick(branch: Branch, steps: Sequence[Commit]) -> Commit | None:
    labels = [f"{step.short_id} {one_line(step.event.summary()[:400], 400)}" for step in steps]
    picker = Picker(labels, preselect=True)

    @cache
    def preview(index: int | None) -> RenderableType:
        return Group() if index is None else preview_of(branch.repo, steps[index])

    def draw() -> ANSI:
        console = Console(force_terminal=True)
        with console.capture() as drawn:
            console.print(Group("", picker.picture(), "", preview(picker.chosen)))
        return ANSI(drawn.get())

    keys = KeyBindings()
    for key in _MOVES:
        keys.add(key)(lambda event: picker.move(_MOVES[event.key_sequence[0].key]))
    for key in ("escape", "c-c", "c-d"):
        keys.add(key, eager=True)(lambda event: event.app.exit())
    keys.add("enter")(lambda event: event.app.exit(result=picker.chosen))
    typed = Buffer(multiline=False, on_text_changed=lambda buffer: picker.narrow(buffer.text))
    search = Window(BufferControl(typed, [BeforeInput(_QUESTION)]), height=1)
    layout = Layout(HSplit([search, Window(FormattedTextControl(draw))]))
    index = Application[int | None](layout, key_bindings=keys, full_screen=True).run()
    return None if index is None else steps[index]

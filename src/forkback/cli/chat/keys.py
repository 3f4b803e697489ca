"""What the keys do, beyond the usual editing of a line."""

import time
from collections.abc import Callable

from prompt_toolkit.filters import Condition, has_completions
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from forkback.cli.chat.screen import Screen

HELP = {
    "Enter": "Send. While the agent works, it reads the message before its next step.",
    "Alt-Enter, Ctrl-J": "Start a new line. So does Enter after a backslash.",
    "Esc": "Interrupt the agent or a command, or leave a question.",
    "Esc Esc": "Pick a step to rewind to, with its diff.",
    "Up, Down, Ctrl-R": "Walk and search what you typed before.",
    "Ctrl-G": "Write in your editor.",
    "Ctrl-D": "Leave.",
    "@path": "Attach a file, an image or a folder's list. Tab completes it.",
    "!command": "Run a shell line in the branch. The agent sees what it printed.",
}
_DOUBLE_PRESS = 0.8
_MOVES = {"up": -1, "down": 1, "pageup": -10, "pagedown": 10}


def bindings(screen: Screen, rewind: Callable[[], None]) -> KeyBindings:
    keys = KeyBindings()
    idle_escape = 0.0

    @keys.add("enter")
    def _(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.complete_state and buffer.complete_state.current_completion:
            buffer.complete_state = None
            if not buffer.text.startswith("/"):
                buffer.insert_text(" ")
                return
        if buffer.document.char_before_cursor == "\\" and buffer.cursor_position:
            buffer.delete_before_cursor()
            buffer.newline(copy_margin=False)
        else:
            screen.submit()

    @keys.add("escape", "enter")
    @keys.add("c-j")
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    @keys.add("escape", filter=~has_completions)
    def _(event: KeyPressEvent) -> None:
        # One that interrupts does not count, so that pressing it hard opens nothing.
        nonlocal idle_escape
        is_second, idle_escape = time.monotonic() - idle_escape < _DOUBLE_PRESS, 0.0
        if screen.interrupt():
            return
        if is_second:
            rewind()
        else:
            idle_escape = time.monotonic()

    @keys.add("escape", filter=has_completions)
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.cancel_completion()

    @keys.add("c-c")
    @keys.add("<sigint>")
    def _(event: KeyPressEvent) -> None:
        if screen.interrupt():
            return
        if event.current_buffer.text:
            event.current_buffer.reset(append_to_history=True)
        elif event.is_repeat:
            screen.leave()
        else:
            screen.say("Ctrl-C again, or Ctrl-D, leaves.", "dim")

    @keys.add("c-d", filter=Condition(lambda: not screen.typed))
    def _(event: KeyPressEvent) -> None:
        screen.leave()

    @keys.add("c-g")
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.open_in_editor()

    @keys.add("c-z")
    def _(event: KeyPressEvent) -> None:
        event.app.suspend_to_background()

    def move(event: KeyPressEvent) -> None:
        assert screen.picker
        screen.picker.move(_MOVES[event.key_sequence[0].key])

    for key in _MOVES:
        keys.add(key, filter=Condition(lambda: screen.picker is not None))(move)
    return keys

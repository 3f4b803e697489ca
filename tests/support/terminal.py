"""A real terminal, under a tmux server of the test's own."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import needs
from tests.support.waiting import wait_until


class Terminal:
    def __init__(self, folder, workspace, patience=20):
        self._patience = patience
        self._tmux = [needs("tmux"), "-u", "-f", "/dev/null", "-S", f"{folder}/socket"]
        self._workspace = workspace
        self._raw = Path(folder, "raw")

    def tmux(self, *args, **options):
        done = subprocess.run([*self._tmux, *args], capture_output=True, text=True, **options)
        return done.stdout

    def start(self, *args, env=None):
        command = shlex.join([str(Path(sys.executable).with_name("forkback")), *args])
        self.tmux(
            *("new-session", "-d", "-x", "110", "-y", "40", "-c", self._workspace),
            *("sh", "-c", f"{command}; echo exit status $?; exec cat"),
            *(";", "pipe-pane", f"cat > {self._raw}"),
            env=os.environ | {"LC_ALL": "C.UTF-8"} | (env or {}),
        )
        return self

    @property
    def text(self):
        """All that was printed and all that is on the screen."""
        return self.tmux("capture-pane", "-p", "-J", "-S", "-").rstrip()

    @property
    def raw(self):
        return self._raw.read_bytes()

    def type(self, text):
        self.tmux("send-keys", "-l", "--", text)

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def see(self, *texts, times=1):
        try:
            wait_until(
                lambda: all(self.text.count(each) >= times for each in texts), self._patience
            )
        except AssertionError:
            pytest.fail(f"{texts} did not appear in:\n{self.text}")

    def see_idle_chat(self):
        """A reply or a command's output shows before its step is recorded and its work ends."""

        def is_idle():
            text = self.text  # It lacks the status line in the middle of a redraw.
            return "Esc interrupts" not in text and re.search(r"(to apply|not applied).*\Z", text)

        wait_until(is_idle, self._patience)

    def send(self, line, *expected):
        """Type a line, and wait until each of `expected` has appeared once more."""
        before = self.text
        self.type(line)
        self.press("Enter")
        for each in expected:
            self.see(each, times=before.count(each) + 1)

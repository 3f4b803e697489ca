"""Saved prompts: the commands and skills that the user and the project keep in files."""

import os
import posixpath
import re
import shlex
import warnings
from collections.abc import Collection, Iterator
from typing import NamedTuple

import click

from forkback.agent.definition import Definition
from forkback.backends.protocol import FileError, Files
from forkback.cli.terminal import one_line
from forkback.errors import UsageError
from forkback.middleware.markdown import Page, mentions, pages_below, read_page
from forkback.middleware.skills import Skills

_FOLDERS = ("~/.claude/commands", ".claude/commands")
_UNUSED_FIELDS = ("model", "context", "agent", "hooks", "disallowed-tools")
_SHELL = re.compile(r"(?<!\S)!`([^`\n]+)`|^```!\n(.*?)\n```$", re.DOTALL | re.MULTILINE)
_PLACEHOLDER = re.compile(r"((?<!\\)\\)?\$(?:ARGUMENTS\[(\d{1,3})\]|(\d{1,3})(?!\w)|(\w+))")
_SECONDS = 120
_MAX_OUTPUT = 50_000


class SavedPrompt(NamedTuple):
    path: str
    page: Page

    @property
    def description(self) -> str:
        first_line = self.page.body.partition("\n")[0].lstrip("# ")
        return one_line(self.page.line("description") or first_line, 200)

    @property
    def usage(self) -> str:
        return self.page.line("argument-hint")

    @property
    def unused(self) -> list[str]:
        """The fields that have no effect here."""
        return [key for key in _UNUSED_FIELDS if key in self.page.fields]

    def mentions(self, typed: str) -> list[str]:
        """The files that it attaches. An @ in the output of a shell line attaches nothing."""
        return mentions(self._arguments(typed).in_text(self.page.body))

    def filled(self, files: Files, typed: str) -> str:
        """Its text with the arguments, and with the output of its shell lines. It blocks."""
        arguments = self._arguments(typed)
        folders = {"SKILL": posixpath.dirname(self.path), "PROJECT": files.cwd}
        body = re.sub(r"\$\{CLAUDE_(SKILL|PROJECT)_DIR\}", lambda m: folders[m[1]], self.page.body)
        # The shell lines are found first, so that no argument and no output can add one.
        text, end = "", 0
        for found in _SHELL.finditer(body):
            text += arguments.in_text(body[end : found.start()])
            line, end = found[1] or found[2], found.end()
            text += self._output(files, line, arguments.in_shell(line))
        text += arguments.in_text(body[end:])
        return text if arguments.were_used or not typed else f"{text}\n\nARGUMENTS: {typed}"

    def _arguments(self, typed: str) -> "_Arguments":
        return _Arguments(typed, " ".join(self.page.items("arguments")).split())

    def _output(self, files: Files, shown: str, line: str) -> str:
        if not files.run_shell:
            raise UsageError(f"{self.path} runs `{shown}`, and this agent has no shell.")
        done = files.run_shell(line, _SECONDS)
        output = click.unstyle(done.text).rstrip()
        if done.exit_code > 1:  # grep and diff end with 1 when nothing is wrong.
            failure = f"`{shown}` in {self.path} ended with status {done.exit_code}"
            raise UsageError(f"Nothing was sent, as {failure}.\n{output[-2000:]}".rstrip())
        return output if len(output) <= _MAX_OUTPUT else f"{output[:_MAX_OUTPUT]}\n[cut here]"


def saved_prompts(
    agent: Definition, files: Files, taken: Collection[str]
) -> dict[str, SavedPrompt]:
    """A skill replaces a command of its name. A name that is `taken` gets `custom:` before it."""
    found = dict(_commands(files))
    for skills in (each for each in agent.middleware if isinstance(each, Skills)):
        for skill in skills.find(files):
            folder = posixpath.basename(posixpath.dirname(skill.path))
            found[folder] = SavedPrompt(skill.path, skill.page)
    return {
        f"custom:{name}" if name.lower() in taken else "-".join(name.split()): prompt
        for name, prompt in sorted(found.items())
        if prompt.page.flag("user-invocable", True)
    }


def _commands(files: Files) -> Iterator[tuple[str, SavedPrompt]]:
    for folder in _FOLDERS:
        top = posixpath.join(files.cwd, os.path.expanduser(folder))
        for path in pages_below(files, top):
            try:
                page = read_page(files, path)
            except FileError as error:
                warnings.warn(f"A command was skipped. {error}", stacklevel=1)
                continue
            if page.fault:
                warnings.warn(f"The command {path} is sent whole, as {page.fault}", stacklevel=1)
            name = posixpath.splitext(posixpath.relpath(path, top))[0]
            yield name.replace("/", ":"), SavedPrompt(path, page)


class _Arguments:
    """What was typed after a command's name. `$0` is its first word."""

    def __init__(self, typed: str, names: list[str]) -> None:
        try:
            words = shlex.split(typed)
        except ValueError:  # An apostrophe in a sentence opens a quotation that never ends.
            words = typed.split()
        self._values = {
            **{name: "".join(words[n : n + 1]) for n, name in enumerate(names)},
            **{str(n): word for n, word in enumerate(words)},
            "ARGUMENTS": typed,
        }
        self.were_used = False

    def in_text(self, text: str) -> str:
        return self._replace(text, self._values)

    def in_shell(self, line: str) -> str:
        """They reach a shell line as variables, so that their text is never run."""
        variables = {key: f"_argument_{n}" for n, key in enumerate(self._values)}
        filled = self._replace(line, {key: f"${{{name}}}" for key, name in variables.items()})
        settings = (f"{variables[key]}={shlex.quote(text)}\n" for key, text in self._values.items())
        return line if filled == line else "".join(settings) + filled

    def _replace(self, text: str, values: dict[str, str]) -> str:
        def value(found: re.Match[str]) -> str:
            key = found[2] or found[3] or found[4]
            if found[1]:  # A backslash keeps a price such as \$1.00 as it is.
                return found[0][1:] if key in values or key.isdigit() else found[0]
            self.were_used |= key in values
            return values.get(key, found[0])

        return _PLACEHOLDER.sub(value, text)

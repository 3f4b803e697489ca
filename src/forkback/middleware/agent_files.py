"""Subagents that are kept as Markdown files, in the form that Claude Code reads."""

import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from forkback.agent.runtime import Runtime
from forkback.backends.protocol import FileError, Files
from forkback.middleware.markdown import Page, pages_below, read_page
from forkback.middleware.subagents import GENERAL, NAME, REPORT, Subagent, Subagents
from forkback.threads import in_thread

_TOOLS = {
    "Read": ["read_file", "ls"],
    "LS": ["ls"],
    "Glob": ["glob"],
    "Grep": ["grep"],
    "Write": ["write_file", "delete"],
    "Edit": ["edit_file"],
    "MultiEdit": ["edit_file"],
    "Bash": ["execute", "*_process", "list_processes"],
    "WebFetch": ["fetch_page"],
    "TodoWrite": ["write_todos"],
}
"""Claude Code's names for tools, and patterns for ours."""
_READ_FIELDS = {"name", "description", "tools", "disallowedTools", "isolation", "color"}


class AgentFile(NamedTuple):
    path: str
    page: Page

    @property
    def unused(self) -> list[str]:
        """The fields that have no effect here."""
        fields = self.page.fields
        return [key for key in fields if key not in _READ_FIELDS and fields[key] != "inherit"]


class AgentFiles(Subagents):
    """Each is the general subagent with another prompt, and perhaps with fewer tools."""

    def __init__(self, usual: Subagents, folders: Sequence[str]) -> None:
        super().__init__([*usual.given.values()])
        self._folders = folders

    async def team(self, runtime: Runtime[Any]) -> dict[str, Subagent]:
        found = await in_thread(self.find, runtime.files)
        return self.given | {name: self._subagent(name, file) for name, file in found.items()}

    def find(self, files: Files) -> dict[str, AgentFile]:
        """A later folder's file replaces an earlier one of the same name."""
        found = {}
        for folder in self._folders:
            for path in pages_below(files, os.path.expanduser(folder)):
                try:
                    page = read_page(files, path)
                    if page.fields or page.fault:  # A README may lie among them.
                        found[_name_of(page)] = AgentFile(path, page)
                except (FileError, ValueError) as error:
                    warnings.warn(f"The subagent {path} was skipped: {error}", stacklevel=1)
        return found

    def _subagent(self, name: str, file: AgentFile) -> Subagent:
        general, page = self.given[GENERAL].definition, file.page
        withheld = set(_meant(page.items("disallowedTools"), general.tools))
        if page.fields.get("tools", "") != "":
            withheld |= general.tools.keys() - set(_meant(page.items("tools"), general.tools))
        if narrowed := [entry for entry in page.items("tools") if entry.startswith("Bash(")]:
            text = f"The subagent {file.path} may run any command, not only {narrowed[0]}."
            warnings.warn(text, stacklevel=1)
        instructions = f"{page.body}\n\n{REPORT}"
        definition = replace(general, name=name, instructions=instructions, withheld=withheld)
        isolated = page.line("isolation") == "worktree"
        return Subagent(definition, page.line("description"), isolated, None)


def _name_of(page: Page) -> str:
    if page.fault:
        raise ValueError(page.fault)
    if not (NAME.fullmatch(name := page.line("name")) and page.line("description")):
        raise ValueError("it needs a description, and a name of letters, digits and '_-.'.")
    return name


def _meant(entries: list[str], tools: Collection[str]) -> Iterator[str]:
    for name in (name for entry in entries for name in entry.partition("(")[0].split()):
        patterns = _TOOLS.get(name, [name, f"{name}__*"])  # `mcp__SERVER` names all of its tools.
        yield from (tool for tool in tools if any(fnmatchcase(tool, each) for each in patterns))

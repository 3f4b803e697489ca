"""Completing /commands, their arguments and @files."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from heapq import nsmallest

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from forkback.cli.chat.changes import files_in
from forkback.cli.chat.chat import Chat
from forkback.cli.chat.commands import all_commands, conversations
from forkback.cli.terminal import one_line
from forkback.errors import ForkbackError
from forkback.models.endpoint import usual_models
from forkback.repo.repo import core_of

_MENTION = re.compile(r"(?<!\S)@(\S*)\Z")
_MOST = 50


class ChatCompleter(Completer):
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._files_in = lru_cache(maxsize=1)(partial(files_in, chat.repo))

    def get_completions(self, document: Document, _: CompleteEvent) -> Iterator[Completion]:
        text = document.text_before_cursor
        if found := _MENTION.search(document.current_line_before_cursor):
            for path in self._paths(found[1]):
                yield Completion(f'"{path}"' if " " in path else path, -len(found[1]), path)
        elif found := re.fullmatch(r"/([\w:.-]*)", text):
            for name, described in all_commands(self._chat).items():
                if name.startswith(found[1]) and name != found[1] and name.isprintable():
                    meta = one_line(" ".join(described), 100)
                    yield Completion(f"/{name}", -len(text), display_meta=meta)
        elif found := re.fullmatch(r"/(\w+) +(\S*)", text):
            for word in self._arguments(found[1]):
                if word.startswith(found[2]) and word != found[2]:
                    yield Completion(word, -len(found[2]))

    def _arguments(self, command: str) -> Iterable[str]:
        if command == "model":
            return usual_models()
        return conversations(self._chat.repo) if command in ("branches", "rewind") else ()

    def _paths(self, typed: str) -> list[str]:
        """The branch's files, and those just made in the folder that is being typed."""
        repo, wanted, folder = self._chat.repo, typed.lower(), os.path.dirname(typed)
        try:
            tree = core_of(repo).snapshot(self._chat.branch.head).workspace
            paths = set(self._files_in(tree))
        except ForkbackError:
            return []
        if typed:
            on_host = os.path.join(repo.workspace, folder)
            with suppress(OSError, ValueError), os.scandir(on_host) as entries:
                paths |= {os.path.join(folder, each.name) for each in entries if each.is_file()}

        def rank(path: str) -> tuple[bool, int, str]:
            names = (path.lower(), os.path.basename(path).lower())
            return not any(name.startswith(wanted) for name in names), path.count("/"), path

        return nsmallest(_MOST, (p for p in paths if wanted in p.lower() and p.isprintable()), rank)

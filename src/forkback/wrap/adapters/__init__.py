"""An adapter for each agent that Forkback knows."""

import os
from collections.abc import Sequence

from forkback.wrap.adapters.claude import ClaudeCode
from forkback.wrap.adapters.codex import Codex
from forkback.wrap.adapters.opencode import Opencode
from forkback.wrap.adapters.protocol import Adapter

ADAPTERS: tuple[type[Adapter], ...] = (ClaudeCode, Codex, Opencode)
_PACKAGE_RUNNERS = ("npx", "bunx", "pnpx")


def adapter_for(command: Sequence[str], directory: str) -> Adapter | None:
    """The adapter for a command that is run in a directory of the user's, if there is one."""
    name, length = os.path.basename(command[0]), 1
    if name in _PACKAGE_RUNNERS:
        length = next((n for n, word in enumerate(command) if n and word[:1] != "-"), 0) + 1
        package = command[length - 1]
        name = package[:1] + package[1:].partition("@")[0]
    for kind in ADAPTERS:
        if name in (kind.name, kind.package):
            return kind(command[:length], command[length:], directory)
    return None

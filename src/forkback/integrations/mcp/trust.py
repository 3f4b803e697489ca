"""Which of a project's servers the user has approved. It is kept outside the project."""

import json
from hashlib import sha256
from pathlib import Path

from forkback.integrations.mcp.config import Server
from forkback.store.location import forkback_home


def is_trusted(workspace: str, server: Server) -> bool:
    try:
        return _record(workspace, server).read_bytes() == _digest(server.entry).encode()
    except OSError:
        return False


def trust(workspace: str, server: Server) -> None:
    """Approve this very definition, in place of any earlier one."""
    record = _record(workspace, server)
    Path(forkback_home()).mkdir(0o700, parents=True, exist_ok=True)
    record.parent.mkdir(0o700, exist_ok=True)
    record.write_text(_digest(server.entry))


def question(server: Server) -> str:
    does = "runs on the host" if server.definition.type == "stdio" else "is reached from the host"
    how = server.definition.describe().replace("\n", "\\n")  # Newlines could hide the start.
    return (
        f"{server.source} defines the MCP server {server.name!r}:\n"
        f"  {how}\n"
        f"It {does} with your rights, outside the branch. No revert takes back what it does.\n"
        "Trust it from now on?"
    )


def _record(workspace: str, server: Server) -> Path:
    return Path(forkback_home(), "mcp-trust", _digest([workspace, server.name]))


def _digest(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()

"""Entries of `.mcp.json` for npm's reference servers."""

import json
from pathlib import Path

from tests.support.programs import needs


def npm_server(name: str, *args) -> dict:
    script = f"{needs('protocols')}/@modelcontextprotocol/server-{name}/dist/index.js"
    return {"command": needs("node"), "args": [script, *map(str, args)]}


def define(folder: Path, /, **servers) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".mcp.json").write_text(json.dumps({"mcpServers": servers}, indent=2))
    return folder / ".mcp.json"

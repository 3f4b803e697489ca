"""The manual's recipes for using Forkback as the MCP server of a real agent."""

import json
import re
from pathlib import Path

import pytest

from tests.agents.model import Call
from tests.agents.user import only, run

pytestmark = pytest.mark.timeout(300)


@only("claude")
def test_the_mcp_recipe_for_claude(agent, model, cli, workspace):
    server = {"command": "forkback", "args": ["mcp", "-b", "claude"], "alwaysLoad": True}
    run("claude", "mcp", "add-json", "forkback", json.dumps(server), cwd=workspace)
    model.script(Call("mcp__forkback__execute", {"command": "touch made"}), "Finished")
    run("claude", "-p", "Do it", "--tools", "", "--allowedTools", "mcp__forkback", cwd=workspace)
    cli("exec", "-b", "claude", "--", "test", "-e", "made")
    assert not (workspace / "made").exists()


@only("codex")
def test_the_mcp_recipe_for_codex(agent, model, cli, home, workspace):
    manual = Path(__file__).parents[2] / "docs/guides/mcp.md"
    (recipe,) = re.findall(
        r"```toml\n(\[mcp_servers.forkback\].*?)```", manual.read_text(), re.DOTALL
    )
    with (home / ".codex/config.toml").open("a") as config:
        config.write(recipe)
    model.script(Call("execute", {"command": "touch made"}, "mcp__forkback"), "Finished")
    run("codex", "exec", "--sandbox", "read-only", "Do it", cwd=workspace)
    cli("exec", "-b", "codex", "--", "test", "-e", "made")
    assert not (workspace / "made").exists()

"""One conversation with tools, images and MCP servers, on each wire format in turn.

The MCP servers are real. A loopback server plays the providers, and refuses what they would.
"""

import json

import pytest

from forkback import ContextLimits, create_deep_agent
from forkback.integrations.mcp import load_mcp_tools
from tests.integrations.protocols.hosting import define_changing, listed
from tests.models.fake_provider import ALL_MODELS, FakeProvider, Reply
from tests.models.talk import PDF, model_for, picture
from tests.support.mcp import define, npm_server

CALLS = [
    ("mcp__everything__get-tiny-image", "{}"),
    ("mcp__everything__get-structured-content", '{"location": "Chicago"}'),
    ("mcp__files__list_allowed_directories", "{}"),
    ("read_file", '{"file_path": "wide.png"}'),
    ("read_file", '{"file_path": "paper.pdf"}'),
    ("execute", '{"command": "true"}'),
    ("no.such tool", "{}"),
]
UNION = {"anyOf": [{"properties": {"a": {"type": "array"}}}, {"required": ["b"]}]}


@pytest.mark.prefix_moves("a server adds a tool")
def test_a_conversation_moves_through_every_wire_format(workspace, repo, monkeypatch):
    (workspace / "wide.png").write_bytes(picture(2400, 8).data)
    (workspace / "paper.pdf").write_bytes(PDF.data)
    define(
        workspace, everything=npm_server("everything"), files=npm_server("filesystem", workspace)
    )
    define_changing()
    branch, added = repo.branch("main"), []
    with FakeProvider() as server, load_mcp_tools(workspace, trust_project=True) as tools:
        server.direct_here(monkeypatch)
        for number, wire in enumerate([*ALL_MODELS, "anthropic"]):
            agent = create_deep_agent(model_for(wire), tools)
            added.append(listed(f"new{number}", inputSchema=UNION))
            offer = ("mcp__s__offer", json.dumps({"tools": added}))
            server.replies = [
                Reply(" ", [offer, *CALLS], thinking=f"On {wire}."),
                Reply(calls=[(f"mcp__s__new{number}", '{"a": []}')]),
            ]
            limited = agent.run(f"Turn {number}", branch=branch, max_steps=2)
            assert limited.status == "limit"
            failed = [each.is_error for each in limited.messages[-9:-2]]
            assert failed == [False] * 6 + [True]
            assert f"mcp__s__new{number}" in json.dumps(server.requests[-1])
            assert f"new{number} ran" in limited.messages[-1].text
            branch.exec("echo by hand")
            in_the_middle = [step for step in branch.log() if step.type == "tool"][1 + number % 3]
            branch = repo.fork(in_the_middle if number % 2 else branch, f"fork-{number}")
        assert all(f"Turn {n}" in json.dumps(server.requests[-1]) for n in range(len(ALL_MODELS)))
        assert json.dumps(server.requests[-1]).count('"image/png"') > 20
        tight = ContextLimits(window=1000, keep=0.5)
        for wire in ALL_MODELS:
            fork = repo.fork(branch, f"short-{wire.replace(' ', '-')}")
            create_deep_agent(model_for(wire), tools, context_limits=tight).run("End", branch=fork)
            assert "compact" in [step.type for step in fork.log()]
        assert server.refusals == []

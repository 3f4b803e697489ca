"""All that a server offers beside plain tools, on the official SDKs. Only the model is scripted."""

import asyncio
from contextlib import contextmanager

import pytest
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.prompts import Prompt

from forkback import Command, create_deep_agent
from forkback.coding import coding_agent
from forkback.defaults import Defaults, config_folder
from forkback.errors import UsageError
from forkback.integrations.mcp import load_mcp_tools
from forkback.integrations.mcp.client import McpServers
from tests.integrations.protocols.hosting import define_changing, hosted, listed
from tests.support.agents import DONE, Recording, results, use
from tests.support.mcp import define, npm_server
from tests.support.waiting import wait_until

gains_a_tool = pytest.mark.prefix_moves("a server adds a tool")


def offer(*tools):
    return use("mcp__s__offer", tools=list(tools))


def run(tools, *turns, **options):
    model = Recording(*turns, DONE)
    return create_deep_agent(model, tools, **options).run("go"), model.requests


@contextmanager
def serving(server, workspace):
    with hosted(lambda _: server.streamable_http_app()) as origin:
        define(config_folder(), s={"url": f"{origin}/mcp"})
        with McpServers(workspace) as servers:
            yield servers


def test_a_malformed_tool_or_result_costs_only_itself(workspace):
    define_changing(
        listed("good"),
        listed("union", inputSchema={"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}),
        listed("php", inputSchema={"type": "object", "properties": [], "required": None}),
        listed("odd", outputSchema={"type": "array"}, annotations={"readOnlyHint": "no"}, icons=1),
        {"name": "bare"},
        listed("text", inputSchema={"type": "string"}),
        listed("short", inputSchema={"type": "object", "properties": {"a": "string"}}),
        {"description": "It has no name."},
        None,
    )
    with pytest.warns(UserWarning, match="is left out") as told, load_mcp_tools(workspace) as tools:
        good = use("mcp__s__good")
        result, _ = run(tools, good, use("mcp__s__reply", content=[{"type": "text"}]), good)
    kept = {tool.name.removeprefix("mcp__s__"): tool.effect for tool in tools}
    assert sorted(kept) == ["bare", "good", "odd", "offer", "php", "reply", "union"]
    assert kept["odd"] == "irreversible"
    assert len(told) == 4
    assert "'text'" in str(told[0].message)
    before, malformed, after = results(result)
    assert "Its reply is malformed" in malformed
    assert before == after  # It is still the same process.


def test_structured_data_is_shown_once(workspace):
    def reply(data, *texts):
        content = [{"type": "text", "text": text} for text in texts]
        return use("mcp__s__reply", content=content, structuredContent=data)

    define_changing()
    with load_mcp_tools(workspace) as tools:
        result, _ = run(
            tools,
            reply({"rows": ["é"]}),
            reply({"rows": [7]}, "Found 1 row."),
            reply({"a": 1, "b": 2}, '{"b":2,"a":1}'),
            reply({"result": "hi"}, "hi"),
            reply({"result": [1, 2]}, "1", "2"),
        )
    shown = ['{"rows": ["é"]}', 'Found 1 row.\n{"rows": [7]}', '{"b":2,"a":1}', "hi", "1\n2"]
    assert results(result) == shown


def test_changes_that_add_no_tool_keep_the_prefix(workspace):
    """The fixture `stable_prefix` checks each request."""
    define_changing(listed("a"), listed("b"))
    with load_mcp_tools(workspace) as tools:
        result, requests = run(
            tools,
            offer(listed("b"), listed("a")),
            offer(listed("b", description="Now in metres.")),
            use("mcp__s__a"),
            offer(listed("a"), listed("b")),
            use("mcp__s__a"),
        )
    assert requests[1].messages[-1].role == "tool"
    assert "do not call them: mcp__s__a" in requests[2].messages[-1].text
    assert "Now in metres." in requests[2].messages[-1].text
    assert "has withdrawn this tool" in results(result)[2]
    assert "a ran" in results(result)[4]


@gains_a_tool
def test_a_new_tool_comes_last_and_stays_for_later_runs_and_subagents(workspace):
    define_changing(listed("b"))
    with load_mcp_tools(workspace) as tools:
        changed = listed("b", inputSchema={"type": "object", "required": ["x"]})
        result, (first, second, third) = run(tools, offer(listed("a"), changed), use("mcp__s__a"))
        _, (later, subagents, *_) = run(tools, use("task", description="help"))
        _, (chosen,) = run([tool for tool in tools if tool.effect == "reversible"])
    assert [each.name for each in second.tools] == [*(e.name for e in first.tools), "mcp__s__a"]
    assert next(e for e in second.tools if e.name == "mcp__s__b").parameters["required"] == ["x"]
    assert "a ran" in results(result)[1]
    assert second.tools == third.tools == later.tools
    assert subagents.tools[-1].name == "mcp__s__a"
    assert chosen.tools[-1].name == "mcp__s__offer"


@gains_a_tool
def test_a_new_tool_does_not_slip_past_approval(workspace):
    def pauses(name, make):
        model = Recording(use(f"mcp__s__{name}"), DONE)
        paused = (agent := make(model)).run("go")
        if paused.status == "paused":
            assert "ran" in results(agent.run(Command("approve"), branch=paused.branch))[0]
        return paused.status == "paused"

    def own(rules):
        return lambda model: create_deep_agent(model, tools, interrupt_on=rules)

    def coding(**defaults):
        return lambda model: coding_agent(Defaults(**defaults), model, tools)

    reads = {"annotations": {"readOnlyHint": True}}
    define_changing(listed("turned", **reads))
    with load_mcp_tools(workspace) as tools:
        run(tools, offer(listed("wipe"), listed("peek", **reads), listed("turned")))
        assert pauses("wipe", own([]))
        assert pauses("turned", own([]))
        assert pauses("peek", own(["mcp__s__p*"]))
        assert not pauses("peek", own([]))
        assert not pauses("wipe", own(None))
        assert pauses("wipe", coding(allow=["mcp__s__reply"]))
        assert pauses("turned", coding())
        assert not pauses("wipe", coding(allow=["mcp__s__*"]))
        assert pauses("wipe", coding(allow=["mcp__s__*"], ask=["mcp__s__wipe"]))


@gains_a_tool
def test_changes_are_followed_in_the_protocol_of_2026(workspace):
    server = MCPServer("s")

    def double(n: int) -> int:
        return 2 * n

    @server.tool()
    async def unlock(ctx: Context) -> None:
        server.add_tool(double)
        await ctx.notify_tools_changed()

    @server.tool()
    async def teach(ctx: Context) -> None:
        async def later():  # No call is under way, so only the notification can tell of it.
            await asyncio.to_thread(wait_until, lambda: finished)
            server.add_prompt(Prompt.from_function(lambda: "Review it.", name="review"))
            await ctx.notify_prompts_changed()

        tasks.append(asyncio.create_task(later()))

    finished, tasks = False, []
    with serving(server, workspace) as servers:
        turns = use("mcp__s__unlock"), use("mcp__s__double", n=21), use("mcp__s__teach")
        assert results(run(servers.tools, *turns)[0])[1] == "42"
        finished = True
        wait_until(lambda: "mcp__s__review" in servers.prompts)


def test_a_server_with_no_tools_yet_still_gives_its_instructions(workspace):
    with serving(MCPServer("s", instructions="Use metres."), workspace) as servers:
        result, (request, _) = run(servers.tools, use("mcp__s__list_tools"))
    assert request.system.endswith("The MCP server s says this of its own tools:\nUse metres.")
    assert results(result) == ["None yet."]


def test_instructions_resources_and_prompts_of_the_reference_server(workspace):
    def typed(name, text):
        return asyncio.run(servers.prompts[f"mcp__all__{name}"].message(text)).text

    define(config_folder(), all=npm_server("everything"))
    with McpServers(workspace) as servers:
        result, requests = run(
            servers.tools,
            use("mcp__all__list_resources"),
            use("mcp__all__read_resource", uri="demo://resource/dynamic/text/1"),
            use("mcp__all__read_resource", uri="demo://resource/dynamic/blob/2"),
            use("mcp__all__read_resource", uri="demo://absent"),
        )
        assert "/mcp__all__args-prompt CITY [STATE]" in servers.describe()
        assert "simple prompt" in typed("simple-prompt", None)
        assert typed("args-prompt", "Paris").endswith("Paris?")
        assert typed("args-prompt", '"Santa Fe" New Mexico').endswith("Santa Fe, New Mexico?")
        assert typed("args-prompt", "state=ID Coeur d'Alene").endswith("Coeur d'Alene, ID?")
        assert "Resource 3" in typed("resource-prompt", "Text 3")
        with pytest.raises(UsageError, match=r"CITY is missing. Use: /mcp__all__args-prompt CITY"):
            typed("args-prompt", "")
        with pytest.raises(UsageError, match="too many arguments"):
            typed("simple-prompt", "more")
    listing, text, blob, absent = results(result)
    assert "Server Instructions" in requests[0].system
    assert "demo://resource/static/document/architecture.md" in listing
    assert "demo://resource/dynamic/text/{resourceId}" in listing
    assert "Resource 1" in text
    assert "Resource 2" in blob
    assert absent.startswith("Error: The MCP server 'all' failed")

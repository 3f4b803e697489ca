"""Each program runs on deepagents and on Forkback, with only the import changed."""

import asyncio
import operator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, NotRequired

import deepagents.backends
import pytest
from langchain.agents import AgentState
from langchain.agents.middleware import TodoListMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import InjectedState, InjectedStore, ToolRuntime
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, StructuredTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config, get_stream_writer
from langgraph.errors import GraphRecursionError, InvalidUpdateError
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command
from pydantic import BaseModel

import forkback
import forkback.langchain
from forkback.errors import UsageError
from tests.support.langchain import THREAD, gist, results, say, script


@pytest.fixture(params=["deepagents", "forkback"])
def lib(request):
    if request.param == "forkback":
        homes = [forkback, forkback.langchain]
    else:
        homes = [deepagents, deepagents.backends, deepagents.backends.utils]
    names = (
        *("create_deep_agent", "create_file_data", "file_data_to_string"),
        *("CompositeBackend", "FilesystemBackend", "StateBackend", "StoreBackend"),
    )
    found = {name: getattr(home, name) for home in homes for name in names if hasattr(home, name)}
    return SimpleNamespace(**found)


@tool(parse_docstring=True)
def search(query: str, limit: Annotated[int, InjectedToolArg] = 1) -> str:
    """Search the shelves.

    Args:
        query: The words to find
    """
    return f"{limit} on {query}"


class Notes(AgentState):
    notes: NotRequired[Annotated[list[str], operator.add]]
    owner: NotRequired[str]


@tool
def note(text: str, key: str, call_id: Annotated[str, InjectedToolCallId]) -> Command:
    """Keep a note."""
    value = [text] if key == "notes" else text
    return Command(update={key: value, "messages": [ToolMessage(text, tool_call_id=call_id)]})


SEARCH = [("search", {"query": "tea"})]


def test_a_tool_is_called_and_its_injected_argument_is_not_the_models_to_set(lib):
    model = script([("search", {"query": "tea", "limit": 9})], "Found.")
    agent = lib.create_deep_agent(model, [search], system_prompt=SystemMessage("Hi."), name="clerk")
    messages = agent.invoke(say())["messages"]
    assert gist(messages) == [
        *(("human", "go"), ("ai", ["search"]), ("tool", "1 on tea"), ("ai", "Found.")),
    ]
    assert [each.name for each in messages] == [None, "clerk", "search", "clerk"]
    assert messages[-1].content == "Found." and model.heard[0][0].text.startswith("Hi.")
    assert model.offered["search"]["parameters"]["properties"] == {
        "query": {"description": "The words to find", "type": "string"}
    }


def test_every_kind_of_tool(lib):
    class Shout(BaseTool):
        name: str = "shout"
        description: str = "Shout."

        def _run(self, text: str, run_manager=None):
            return text.upper()

    @tool(response_format="content_and_artifact")
    def rows() -> tuple[str, list]:
        """Count rows."""
        return "2 rows", [1, 2]

    @tool
    async def wait() -> dict:
        """Wait."""
        await asyncio.sleep(0.01)
        return {"waited": True}

    def query(query: str, config: RunnableConfig, hidden: Annotated[int, InjectedToolArg] = 3):
        """Run SQL."""
        return f"{query} {hidden} {config['configurable']['thread_id']}"

    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    raw = StructuredTool(name="raw", description="Echo.", args_schema=schema, func=lambda **a: a)
    calls = [("wait", {}), ("shout", {"text": "a"}), ("rows", {}), ("raw", {"a": 1})]
    model = script([*calls, ("search", {})], "Done.")
    agent = lib.create_deep_agent(model, [Shout(), rows, wait, raw, search])
    state = asyncio.run(agent.ainvoke(say()))
    assert results(state)[:4] == ['{"waited": true}', "A", "2 rows", '{"a": 1}']
    assert state["messages"][4].artifact == [1, 2]
    assert state["messages"][6].status == "error" and "query" in results(state)[4]

    model = script([("query", {"query": "q"})], "Done.")
    assert results(lib.create_deep_agent(model, [query]).invoke(say(), THREAD)) == ["q 3 one"]
    assert list(model.offered["query"]["parameters"]["properties"]) == ["query"]


def test_a_tool_that_returns_directly_ends_the_run(lib):
    direct = search.model_copy(update={"return_direct": True})
    state = lib.create_deep_agent(script(SEARCH), [direct]).invoke(say())
    assert gist(state["messages"])[-1] == ("tool", "1 on tea")


def test_a_tool_sees_the_state_the_context_and_the_store(lib):
    @dataclass
    class Context:
        user: str

    @tool
    def look(
        runtime: ToolRuntime[Context],
        owner: Annotated[str, InjectedState("owner")],
        store: Annotated[object, InjectedStore()],
    ) -> str:
        """Look around."""
        store.put(("seen",), runtime.tool_call_id, {"by": runtime.context.user})
        return f"{owner} {runtime.state['messages'][0].text} {list(runtime.state['files'])}"

    store = InMemoryStore()
    agent = lib.create_deep_agent(
        script([("look", {})], "Done."),
        [look],
        store=store,
        state_schema=Notes,
        context_schema=Context,
    )
    given = say(owner="ada", files={"/a": lib.create_file_data("a")})
    assert results(agent.invoke(given, context={"user": "bo"})) == ["ada go ['/a']"]
    assert store.get(("seen",), "call00").value == {"by": "bo"}


def test_commands_update_the_state_through_its_reducers_in_subagents_too(lib):
    def keep(*texts):
        return [("note", {"text": text, "key": "notes"}) for text in texts]

    helper = {"name": "helper", "description": "Helps.", "system_prompt": "Help."}
    helper["model"] = script([("note", {"text": "bo", "key": "owner"})], "Helped.")
    task = [("task", {"description": "Help", "subagent_type": "helper"})]
    model = script(keep("a", "b"), task, "Done.")
    agent = lib.create_deep_agent(model, [note], subagents=[helper], state_schema=Notes)
    state = agent.invoke(say(notes=["first"]))
    assert sorted(state["notes"]) == ["a", "b", "first"] and state["owner"] == "bo"
    assert results(state) == ["a", "b", "Helped."]


def test_parallel_updates_of_a_key_with_no_reducer_are_an_error(lib):
    model = script([("note", {"text": text, "key": "owner"}) for text in "ab"], "Done.")
    with pytest.raises((InvalidUpdateError, UsageError), match="owner"):
        lib.create_deep_agent(model, [note], state_schema=Notes).invoke(say())


def test_a_command_writes_and_deletes_files(lib):
    def save(runtime: ToolRuntime):
        """Save a file."""
        done = ToolMessage("saved", tool_call_id=runtime.tool_call_id)
        files = {"/new": lib.create_file_data("new"), "/old": None}
        return Command(update={"files": files, "messages": [done]})

    agent = lib.create_deep_agent(script([("save", {})], "Done."), [save])
    files = agent.invoke(say(files={"/old": lib.create_file_data("old")}))["files"]
    assert {path: lib.file_data_to_string(file) for path, file in files.items()} == {"/new": "new"}


def test_a_run_starts_from_a_history_and_files_and_keeps_a_plan(lib):
    todos = [{"content": "Brew", "status": "pending"}]
    write = ("write_file", {"file_path": "/out.md", "content": "tea"})
    model = script([("write_todos", {"todos": todos}), write], "Done.")
    agent = lib.create_deep_agent(model, skills=["/skills/"], middleware=[TodoListMiddleware()])
    history = [
        ("user", "hello"),
        AIMessage("", tool_calls=[{"id": "old", "name": "ls", "args": {"path": "/"}}]),
        {"role": "tool", "content": "nothing", "tool_call_id": "old"},
        {"role": "assistant", "content": "It is empty."},
        HumanMessage("go"),
    ]
    skill = lib.create_file_data("---\nname: tea\ndescription: Brews tea\n---\n")
    state = agent.invoke({"messages": history, "files": {"/skills/tea/SKILL.md": skill}})
    system, *heard = model.heard[0]
    assert "Brews tea" in system.text
    assert gist(heard) == gist(state["messages"][:5])
    assert [each.type for each in heard] == ["human", "ai", "tool", "ai", "human"]
    assert state["todos"] == todos and state["files"]["/out.md"]["content"] == "tea"


def test_a_thread_goes_on_only_with_a_checkpointer(lib):
    saver = InMemorySaver()
    first = lib.create_deep_agent(script("a"), checkpointer=saver).invoke(say("1"), THREAD)
    agent = lib.create_deep_agent(script("b", "c", "d"), checkpointer=saver)
    second = agent.invoke({"messages": [*first["messages"], ("user", "2")]}, THREAD)
    assert [each.text for each in second["messages"]] == ["1", "a", "2", "b"]
    assert gist(agent.get_state(THREAD).values["messages"]) == gist(second["messages"])
    for odd in ("a b", "a:b"):
        config = {"configurable": {"thread_id": odd}}
        assert agent.get_state(config).next == ()
        assert len(agent.invoke({"messages": "3"}, config)["messages"]) == 2

    forgetful = lib.create_deep_agent(script("a", "b"))
    assert [len(forgetful.invoke(say(), THREAD)["messages"]) for _ in "12"] == [2, 2]
    with pytest.raises(ValueError, match="thread_id"):
        agent.invoke(say())


@pytest.mark.parametrize("by_id", [False, True])
def test_calls_wait_for_approval(lib, by_id):
    rule = {"allowed_decisions": ["edit", "reject"], "description": "Search?"}
    agent = lib.create_deep_agent(
        script(SEARCH * 2, "Done."),
        [search],
        interrupt_on={"search": rule},
        checkpointer=InMemorySaver(),
    )
    (interrupt,) = agent.invoke(say(), THREAD)["__interrupt__"]
    assert interrupt.value == {
        "action_requests": [{"name": "search", "args": {"query": "tea"}, "description": "Search?"}]
        * 2,
        "review_configs": [{"action_name": "search", "allowed_decisions": ["edit", "reject"]}] * 2,
    }
    waiting = agent.get_state(THREAD)
    assert waiting.next and waiting.interrupts == waiting.tasks[0].interrupts == (interrupt,)

    edit = {"type": "edit", "edited_action": {"name": "search", "args": {"query": "jam"}}}
    resume = {"decisions": [edit, {"type": "reject", "message": "Once is enough."}]}
    done = agent.invoke(
        Command(resume={interrupt.id: resume} if by_id else resume), THREAD, version="v2"
    )
    text = "\n".join(results(done.value))
    assert "1 on jam" in text and "Once is enough." in text and done.interrupts == ()


def test_memories_go_to_the_store_in_the_same_form(lib):
    store = InMemoryStore()
    store.put(("one", "ada"), "/old.md", lib.create_file_data("Likes tea."))
    store.put(("one", "ada", "below"), "/hidden.md", lib.create_file_data("Not hers."))
    memories = lib.StoreBackend(
        namespace=lambda runtime: (get_config()["configurable"]["thread_id"], runtime.context)
    )
    write = ("write_file", {"file_path": "/memories/new.md", "content": "Likes jam."})
    model = script([write], [("read_file", {"file_path": "/memories/hidden.md"})], "Done.")
    agent = lib.create_deep_agent(
        model,
        store=store,
        memory=["/memories/old.md"],
        backend=lib.CompositeBackend(lib.StateBackend(), {"/memories/": memories}),
    )
    assert "Not hers." not in results(agent.invoke(say(), THREAD, context="ada"))[1]
    assert "Likes tea." in model.heard[0][0].text
    saved = store.get(("one", "ada"), "/new.md").value
    assert saved.keys() == {"content", "encoding", "created_at", "modified_at"}
    assert saved["content"] == "Likes jam."


def test_an_agent_is_configured_by_files_on_disk(lib, tmp_path):
    (tmp_path / "skills/tea").mkdir(parents=True)
    (tmp_path / "skills/tea/SKILL.md").write_text("---\nname: tea\ndescription: Brews tea\n---\n")
    (tmp_path / "AGENTS.md").write_text("Be brief.")
    model = script([("write_file", {"file_path": "/out/a.md", "content": "a"})], "Done.")
    backend = lib.FilesystemBackend(root_dir=tmp_path)
    agent = lib.create_deep_agent(
        model=model, memory=["./AGENTS.md"], skills=["./skills/"], subagents=[], backend=backend
    )
    agent.invoke(say())
    assert "Be brief." in model.heard[0][0].text and "Brews tea" in model.heard[0][0].text
    assert (tmp_path / "out/a.md").read_text() == "a"


def test_a_structured_response(lib):
    class Tea(BaseModel):
        cups: int

    name = "final_answer" if lib.StateBackend is forkback.StateBackend else "Tea"
    agent = lib.create_deep_agent(script([(name, {"cups": 2})]), response_format=ToolStrategy(Tea))
    assert agent.invoke(say())["structured_response"] == Tea(cups=2)
    agent = lib.create_deep_agent(script([(name, {"cups": 3})]), response_format=ToolStrategy(Tea))
    updates = [each or {} for chunk in agent.stream(say()) for each in chunk.values()]
    assert [*filter(None, (each.get("structured_response") for each in updates))] == [Tea(cups=3)]


def test_the_recursion_limit_and_callbacks_of_a_config(lib):
    class Listener(BaseCallbackHandler):
        def on_chat_model_start(self, *_, **__):
            heard.append("model")

        def on_tool_start(self, *_, **__):
            heard.append("tool")

    heard = []
    agent = lib.create_deep_agent(script(*[SEARCH] * 9), [search]).with_config(recursion_limit=6)
    with pytest.raises(GraphRecursionError, match="recursion_limit"):
        agent.invoke(say(), {"callbacks": [Listener()]})
    assert heard[:4] == ["model", "tool"] * 2 and len(heard) <= 6


def test_the_values_mode(lib):
    async def sizes():
        agent = lib.create_deep_agent(script(SEARCH * 2, "Done."), [search])
        chunks = agent.astream({"messages": [("user", "go")]}, config=THREAD, stream_mode="values")
        return [len(chunk["messages"]) async for chunk in chunks]

    assert list(dict.fromkeys(asyncio.run(sizes()))) == [1, 2, 4, 5]


def test_the_updates_mode_is_the_default_and_shows_an_interrupt(lib):
    def nodes(given):
        chunks = agent.stream(given, THREAD)
        return [pair for chunk in chunks for pair in chunk.items() if "Middleware" not in pair[0]]

    agent = lib.create_deep_agent(
        script(SEARCH, "Done."),
        [search],
        interrupt_on={"search": True},
        checkpointer=InMemorySaver(),
    )
    (first, update), (second, interrupts) = nodes(say())
    assert (first, gist(update["messages"])) == ("model", [("ai", ["search"])])
    assert (second, interrupts[0].value["action_requests"][0]["name"]) == (
        "__interrupt__",
        "search",
    )
    rest = nodes(Command(resume={"decisions": [{"type": "approve"}]}))
    assert [(node, *gist(update["messages"])) for node, update in rest] == [
        ("tools", ("tool", "1 on tea")),
        ("model", ("ai", "Done.")),
    ]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_tokens_and_custom_chunks_stream_from_subagents(lib, version):
    def work() -> str:
        """Work."""
        get_stream_writer()("half")
        return "Worked."

    helper = {"name": "helper", "description": "Helps.", "system_prompt": "Help.", "tools": [work]}
    task = [("task", {"description": "Help", "subagent_type": "helper"})]
    model = script(task, [("work", {})], "ab", "cd")
    agent = lib.create_deep_agent(model, subagents=[helper], name="boss")
    seen = []
    modes = ["messages", "custom"]
    for chunk in agent.stream(say(), stream_mode=modes, subgraphs=True, version=version):
        ns, mode, data = (chunk["ns"], chunk["type"], chunk["data"]) if version == "v2" else chunk
        if mode == "messages":
            token, about = data
            said = token.text or [call["name"] for call in token.tool_call_chunks]
            data = said and (about["lc_agent_name"], about["langgraph_node"], said)
        if data:
            seen.append((*(part.partition(":")[0] for part in ns), data))
    assert seen == [
        (("boss", "model", ["task"]),),
        ("tools", ("helper", "model", ["work"])),
        ("tools", "half"),
        ("tools", ("helper", "tools", "Worked.")),
        *(("tools", ("helper", "model", letter)) for letter in "ab"),
        (("boss", "tools", "ab"),),
        *((("boss", "model", letter),) for letter in "cd"),
    ]

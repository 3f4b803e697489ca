"""What a ported program gains on Forkback, and what it is told when it asks for too much."""

import base64
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import deepagents.backends
import pytest
from langchain.agents.middleware import ModelRetryMiddleware, wrap_tool_call
from langchain.tools import ToolRuntime
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
from langchain_core.tools import tool
from langchain_google_genai import ChatGoogleGenerativeAI
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt

from forkback import FilesystemBackend, LocalShellBackend, Repo, StoreBackend, create_deep_agent
from forkback.errors import UsageError
from forkback.models import ModelError
from forkback.testing import ScriptedModel
from tests.models.fake_provider import FakeProvider
from tests.models.streams import OUTPUT_TOKENS, Reply, signature_of
from tests.models.talk import picture
from tests.support.langchain import THREAD, gist, results, say, script


def thread(name):
    return {"configurable": {"thread_id": name}}


def test_a_thread_is_a_branch_that_outlives_the_program_and_forks_at_a_message(workspace):
    with Repo.open(workspace) as repo:
        model = script([("execute", {"command": "echo one > a"})], "Written.")
        first = create_deep_agent(model, checkpointer=repo).invoke(say(), THREAD)
    with Repo.open(workspace) as repo:
        repo.fork(first["messages"][0].id, "before")
        look = [("execute", {"command": "cat a || true"})]
        agent = create_deep_agent(script(look, "Yes.", look, "No."), checkpointer=repo)
        later = agent.invoke(say("look"), THREAD)
        assert later["messages"][:4] == first["messages"] and results(later)[-1] == "one"
        assert "No such file" in results(agent.invoke(None, thread("before")))[0]
        assert agent.get_state(THREAD).metadata["branch"] == repo.branch("one")


def test_langchains_objects_work_in_a_plain_run_and_survive_an_override():
    @tool
    def execute(query: str, runtime: ToolRuntime[str]) -> str:
        """Run SQL."""
        return f"{query} for {runtime.context}"

    agent = create_deep_agent(script("Unused."), [execute])
    agent = agent.override(model=script([("execute", {"query": "q"})], "Done."))
    assert agent.run("go", context="ada").messages[2].text == "q for ada"


def test_claude_gets_its_thinking_back_and_caches_over_several_blocking_calls():
    search = {"type": "web_search_20250305", "name": "web_search"}
    encoded = base64.b64encode(picture().data).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}
    with FakeProvider() as server:
        server.replies = [Reply("Looking.", [("ls", "{}")], thinking="Hm."), Reply("Empty.")]
        model = ChatAnthropic(
            model="claude-sonnet-4-6", base_url=server.url, api_key="none", streaming=True
        )
        agent = create_deep_agent(model, [search], checkpointer=InMemorySaver())
        state = agent.invoke(say([{"type": "text", "text": "go"}, image]), THREAD)
        tokens = [token for token, _ in agent.stream(say(), THREAD, stream_mode="messages")]
    assert search in server.requests[0]["tools"]
    question, answer, *_ = server.requests[2]["messages"]
    assert question["content"][1]["source"]["data"] == encoded
    kinds = [block["type"] for block in answer["content"]]
    assert kinds == ["thinking", "redacted_thinking", "text", "tool_use"]
    assert answer["content"][0]["signature"] == signature_of("Hm.")
    assert all(request["cache_control"] == {"type": "ephemeral"} for request in server.requests)
    assert state["messages"][-1].usage_metadata["output_tokens"] == OUTPUT_TOKENS
    assert "".join(token.text for token in tokens) == "ok"


def test_gemini_gets_its_signature_back_and_has_nothing_to_warn_of(caplog):
    with FakeProvider() as server:
        server.replies = [Reply("Looking.", [("ls", "{}")], thinking="Hm."), Reply("Empty.")]
        model = ChatGoogleGenerativeAI(
            model="gemini-3.8-flash", base_url=server.url, api_key="none", streaming=True
        )
        assert create_deep_agent(model).run("go").output == "Empty."
    assert signature_of("Hm.") in str(server.requests[1]) and "not supported" not in caplog.text


def test_a_full_context_is_summarised_and_the_result_keeps_every_message():
    thought = [{"type": "thinking", "thinking": "Hm.", "signature": "x"}]
    look = AIMessage(thought, tool_calls=[{"id": "a", "name": "ls", "args": {}}])
    model = script(look, ContextOverflowError("Too long"), "A summary.", "Done.")
    state = create_deep_agent(model).invoke(say())
    assert [each.type for each in state["messages"]] == ["human", "ai", "tool", "ai"]
    assert state["messages"][1].content == thought
    assert "A summary." in model.heard[-1][1].text and model.heard[-1][2].content == ""


def test_threads_of_one_saver_run_at_once():
    model = ScriptedModel(lambda messages: {"text": " ".join(each.text for each in messages[::2])})
    agent = create_deep_agent(model, checkpointer=InMemorySaver())

    def talk(number):
        agent.invoke(say(f"a{number}"), thread(number))
        return agent.invoke(say(f"b{number}"), thread(number))["messages"][-1].text

    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(talk, range(16))] == [f"a{n} b{n}" for n in range(16)]


def test_an_agent_with_a_config_still_streams_for_the_chat():
    agent = create_deep_agent(script("Hello.")).with_config(recursion_limit=9)
    assert [*agent.stream("go")][-1]["data"].output == "Hello."


def test_a_refused_reply_is_an_error_and_its_calls_do_not_run():
    call = {"id": "a", "name": "write_file", "args": {"file_path": "/a", "content": ""}}
    refused = AIMessage("", tool_calls=[call], response_metadata={"stop_reason": "refusal"})
    agent = create_deep_agent(script(refused), checkpointer=InMemorySaver())
    with pytest.raises(ModelError, match="refused"):
        agent.invoke(say(), THREAD)
    assert agent.get_state(THREAD).values["files"] == {}


def test_a_model_with_fallbacks():
    model = script(OSError("Down")).with_fallbacks([script("Up.")])
    assert create_deep_agent(model).run("go").output == "Up."


def test_a_run_goes_on_after_its_model_failed():
    agent = create_deep_agent(script(OSError("Down"), "Up."), checkpointer=InMemorySaver())
    with pytest.raises(ModelError, match="OSError: Down"):
        agent.invoke(say(), THREAD)
    assert gist(agent.invoke(None, THREAD)["messages"]) == [("human", "go"), ("ai", "Up.")]


def test_a_store_is_listed_past_its_first_page_and_a_revert_says_what_stays():
    store = InMemoryStore()
    for number in range(150):
        store.put(("a",), f"/{number}.md", {"content": ["old", "form"]})
    store.put(("a", "below"), "/hidden.md", {"content": ""})
    model = script([("ls", {"path": "/"}), ("delete", {"file_path": "/0.md"})], "Done.")
    result = create_deep_agent(model, backend=StoreBackend(store, namespace="a")).run("go")
    assert result.messages[2].text.count(".md") == 150 and store.get(("a",), "/0.md") is None
    assert "delete /0.md" in str(result.branch.revert(result.branch.log()[-1]))


def agent(*turns, **arguments):
    return create_deep_agent(script(*turns), **arguments)


def calling(function, **arguments):
    return agent([(function.__name__, {})], tools=[function], **arguments).invoke(say())


def asks():
    return interrupt("Sure?")


def returning(runtime, goto=(), **update):
    done = ToolMessage("done", tool_call_id=runtime.tool_call_id)
    return Command(update={"messages": [done], **update}, goto=goto)


def jumps(runtime: ToolRuntime):
    return returning(runtime, goto="model")


def keeps_an_object(runtime: ToolRuntime):
    return returning(runtime, thing=object())


def writes(runtime: ToolRuntime):
    return returning(runtime, files={"/a": "a"})


def edits_a_message():
    kept = agent("a", checkpointer=InMemorySaver())
    messages = kept.invoke(say(), THREAD)["messages"]
    messages[0].content = "other"
    kept.invoke({"messages": messages}, THREAD)


@pytest.mark.parametrize(
    ("program", "replacement"),
    [
        (lambda: agent(permissions=[object()]), "Permissions"),
        (lambda: agent(checkpointer=BaseCheckpointSaver()), "checkpointer=Repo.open"),
        (lambda: agent(store="a.db"), "StoreBackend"),
        (lambda: agent(backend=deepagents.backends.StateBackend()), "Import it from forkback"),
        (lambda: LocalShellBackend(inherit_env=True), "env=os.environ"),
        (lambda: agent(middleware=[ModelRetryMiddleware()]), "max_retries"),
        (lambda: agent(middleware=[wrap_tool_call(lambda *_: None)]), "forkback.wrap_tool_call"),
        (lambda: agent(subagents=[{"name": "a", "runnable": 1}]), "Call the graph from a tool"),
        (lambda: create_deep_agent(script().with_retry()), "max_retries"),
        (lambda: import_module("forkback").CompiledSubAgent, "Call the graph from a tool"),
        (lambda: agent().astream_events, "astream with"),
        (lambda: agent().get_state_history, "repo.log"),
        (lambda: agent().stream(say(), stream_mode="debug"), "Use: values, updates"),
        (lambda: agent().invoke(say(), interrupt_before=["tools"]), "interrupt_on"),
        (lambda: agent().invoke(say(), {"configurable": {"checkpoint_id": "1"}}), "repo.fork"),
        (lambda: agent().invoke("go"), '"messages"'),
        (lambda: agent().invoke({"messages": [RemoveMessage(id="1")]}), "revert or fork"),
        (lambda: agent().invoke(say([{"type": "image", "url": "a.png"}])), "as base64"),
        (lambda: agent().invoke(Command(resume="approve")), "checkpointer="),
        (edits_a_message, "revert or fork"),
        (lambda: calling(asks), "interrupt_on={'asks': True}"),
        (lambda: calling(jumps), "return_direct"),
        (lambda: calling(keeps_an_object), "plain data"),
        (lambda: calling(writes, backend=FilesystemBackend()), "StateBackend"),
    ],
)
def test_what_is_not_supported_names_its_replacement(program, replacement, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((UsageError, AttributeError, ImportError)) as refusal:
        program()
    assert replacement in str(refusal.value)


def test_nothing_needs_langchain_until_invoke():
    program = """
import sys
sys.modules.update(dict.fromkeys(["langchain", "langchain_core", "langgraph", "deepagents"]))
from forkback import create_deep_agent
from forkback.testing import ScriptedModel
def look(): ...
agent = create_deep_agent(ScriptedModel([{"text": "ran"}]), [look], name="a")
print(agent.run("go").output)
agent.invoke({"messages": "go"})
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "ran\n" and "pip install 'forkback[langchain]'" in done.stderr

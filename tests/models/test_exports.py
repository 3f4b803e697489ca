"""An export holds what the strict server received, after every repair."""

import io
import json
from base64 import b64decode, b64encode, urlsafe_b64encode
from itertools import product

import pytest

from forkback import FilesystemBackend, create_deep_agent, wrap_model_call
from forkback.meta import export
from forkback.models import ProviderModel, ToolSchema
from forkback.trace.messages import UserMessage
from tests.models.fake_provider import Reply
from tests.models.talk import model_for, picture
from tests.models.test_any_conversation import AWKWARD_HISTORY, AWKWARD_TOOLS, BROKEN

REFUSED_TOOL = ToolSchema("bad", "Bad.", {"properties": {"n": {"maxLength": "long"}}})
ON_CHAT_COMPLETIONS = ("chat", "openrouter", "azure", "local")


def exported(branch, format="jsonl"):
    export(branch.repo, branch, file := io.BytesIO(), format=format)
    if format == "atif":
        return json.loads(file.getvalue())
    return [json.loads(line) for line in file.getvalue().splitlines()]


def awkward_run(server, wire, folder):
    """Return the branch of a run that needs every repair, and the requests that were answered."""
    (folder / "large.png").write_bytes(picture(2500, 50).data)
    answered = []

    @wrap_model_call
    def offer_more(request, handler):
        return handler(request.override(tools=[*request.tools, *AWKWARD_TOOLS, REFUSED_TOOL]))

    @wrap_model_call
    def scramble(request, handler):
        return handler(request.override(messages=[*AWKWARD_HISTORY, *request.messages]))

    def answer(body):
        if "I speak first" not in json.dumps(body):  # It is a probe for the bad image.
            return Reply("OK")
        answered.append(body)
        (renamed,) = {word for word in json.dumps(body).split('"') if word[:4] == "____"}
        reads = [("read_file", json.dumps({"file_path": name})) for name in ("/large.png", "/no")]
        return Reply("Look", [*reads, (renamed, "{}")]) if len(answered) == 1 else Reply("Seen")

    server.answer = answer
    agent = create_deep_agent(
        model_for(wire),
        system_prompt="Be brief.",
        builtin_tools=["read_file"],
        backend=FilesystemBackend(folder),
        middleware=[offer_more, scramble],
    )
    branch = agent.run("Go", history=[UserMessage((picture(shade=9), BROKEN))]).branch
    assert server.take_refusals()
    return branch, answered


def plainly(value):
    """Chat messages without what does not reach a model, such as cache breakpoints."""
    if isinstance(value, list):
        if all(isinstance(each, dict) and each.get("type") == "text" for each in value):
            return "".join(each["text"] for each in value)
        return [*map(plainly, value)]
    if not isinstance(value, dict):
        return value
    unseen = ("cache_control", "filename", "strict")
    return {key: plainly(each) for key, each in value.items() if each and key not in unseen}


def strings(value):
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from strings(each)
    elif isinstance(value, str):
        yield value


def contents(message):
    """Each text and file of an exported message, in every spelling that a wire format has."""
    content = message["content"]
    for part in [{"text": content}] if isinstance(content, str) else content:
        if "text" not in part:
            url = [*strings(part)][-1]
            data = b64decode(url.partition(",")[2])
            yield {url, b64encode(data).decode(), urlsafe_b64encode(data).decode()}
        elif part["text"]:
            yield {part["text"]}


def test_every_repair_is_in_the_export(server, any_wire, tmp_path):
    branch, answered = awkward_run(server, any_wire, tmp_path)
    turns = exported(branch)
    assert [turn["exact"] for turn in turns] == [True, True]
    for turn, body in zip(turns, answered, strict=True):
        sent = set(strings(body))
        if any_wire in ON_CHAT_COMPLETIONS:
            assert plainly(turn["prompt"]) == plainly(body["messages"])
            assert plainly(turn["tools"]) == plainly(body["tools"])
        assert all(sent & forms for message in turn["prompt"] for forms in contents(message))
        names = [tool["function"]["name"] for tool in turn["tools"]]
        assert sent >= set(names) and len(names) == 1 + len(AWKWARD_TOOLS)
        assert "server refused it" in json.dumps(turn["prompt"])
    called = [call["function"]["name"] for call in turns[0]["completion"][0]["tool_calls"]]
    assert set(called) <= set(names)


@pytest.mark.parametrize(
    ("model", "field"),
    [
        *product(["vllm:mine", "openai-chat:mine"], ["reasoning_content", "reasoning", "content"]),
        *product(["ollama:qwen3"], ["reasoning", "content"]),
    ],
)
def test_reasoning_is_exported_where_it_was_sent_back(server, model, field):
    server.replies = [Reply("Look", [("ls", "{}")], thinking="Hm", thinking_in=field)]
    agent = create_deep_agent(ProviderModel(model, context_window=32_000), builtin_tools=["ls"])
    first, second = exported(agent.run("Go").branch)
    assert first["completion"][0]["reasoning_content"] == "Hm"
    assert second["prompt"] == server.requests[1]["messages"]


def test_atif_has_the_exchange_only_if_it_differs(server, main):
    agent = create_deep_agent(model_for("chat"), builtin_tools=[])
    agent.run("Go", branch=main)
    agent.run("Again", branch=main, history=[UserMessage((BROKEN,))])
    assert server.take_refusals()
    first, second = (step for step in exported(main, "atif")["steps"] if step["source"] == "agent")
    assert "exchange" not in first["extra"]
    assert plainly(second["extra"]["exchange"]["prompt"]) == plainly(
        server.requests[-1]["messages"]
    )


def test_a_turn_that_was_picked_into_another_conversation_is_not_exact(server, main):
    create_deep_agent(model_for("chat")).run("Go", branch=main)
    (elsewhere := main.repo.branch("elsewhere")).pick(main.head)
    assert [turn["exact"] for turn in exported(main) + exported(elsewhere)] == [True, False]

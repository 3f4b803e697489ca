"""The user learns what was left out of a request, and what the unusable replies cost."""

import base64
from io import BytesIO

import PIL.Image
import pytest
from langchain_core.messages import AIMessage
from mcp import types

from forkback import create_deep_agent
from forkback.integrations.mcp.content import from_mcp
from forkback.meta import Budget
from forkback.meta.recording import spent_on
from forkback.models import ModelError
from forkback.repo.steps import remarks
from forkback.testing import ScriptedModel
from forkback.trace.messages import (
    AssistantMessage,
    Image,
    Text,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from tests.models.fake_provider import Failure, Reply
from tests.models.streams import INPUT_TOKENS
from tests.models.talk import PDF, ask, model_for, noise, picture, user
from tests.support.langchain import Script, script

DAMAGED = Image("image/png", picture(3000, 50).data[:60])


@pytest.mark.parametrize("part", [PDF, DAMAGED], ids=["refused", "damaged"])
def test_what_is_left_out_is_a_notice_of_one_step(server, main, part):
    agent = create_deep_agent(model_for("local"))
    result = agent.run(UserMessage((Text("Look"), part)), branch=main)
    (notice,) = result.notices
    assert notice.code == "not-sent" and notice.startswith("Left out 1 of")
    assert [each.code for each in remarks(main.head)] == ["not-sent"]
    assert not agent.run("Again", branch=main).notices
    assert not remarks(main.head)


def test_run_prints_the_notice_once(server, cli):
    server.replies = [Failure(400, "Invalid schema for function 'glob'"), Reply("ok")]
    done = cli("run", "-m", "openai-chat:gpt-4.1", "Hi")
    assert done.stderr.count("Left out") == 1
    assert "forkback: Left out the tool glob," in done.stderr


@pytest.mark.parametrize(("stop", "requests"), [("malformed", 2), ("window", 3)])
def test_an_unusable_reply_counts_in_the_usage_and_the_budget(server, stop, requests):
    server.replies = [Reply("Hm", stop=stop)]
    budget, model = Budget(), model_for("bedrock", price=(1000, 0))
    agent = create_deep_agent(model, middleware=[budget])
    result = agent.run("Go on", history=[user("Hi"), AssistantMessage((Text("Hello"),))])
    assert len(server.requests) == requests
    assert result.usage == budget.usage
    assert (result.usage.input_tokens, result.usage.cost) == (requests * INPUT_TOKENS, requests)
    step = result.branch.head.event
    assert (step.message.usage.cost, step.usage.cost) == (1, 2)


def test_a_refusal_counts_in_the_budget_and_in_a_step_that_no_model_sees(server, wire, repo, main):
    server.replies = [Reply("No", stop="refusal")]
    agent = create_deep_agent(model_for(wire), middleware=[budget := Budget()])
    with pytest.raises(ModelError, match="refused") as caught:
        agent.run("Hi", branch=main)
    assert budget.usage == caught.value.usage == main.head.event.usage
    assert agent.run(branch=main).output == "ok"
    assert server.requests[0] == server.requests[1]
    assert spent_on(repo, main.log()[::-1]).usage.input_tokens == 2 * INPUT_TOKENS


def test_the_log_shows_what_a_refusal_cost(server, cli):
    server.replies = [Reply("No", stop="refusal")]
    cli("run", "-b", "main", "-m", "openai-chat:gpt-4.1", "Hi", status=1)
    assert "no usable reply from the model (1,000" in cli("log", "main").stdout


@pytest.mark.parametrize("stop", ["SAFETY", "MALFORMED_FUNCTION_CALL"])
def test_an_unusable_reply_of_a_langchain_model_is_an_error_that_counts(stop):
    counts = {"input_tokens": 7, "output_tokens": 1, "total_tokens": 8}
    reply = AIMessage("I will", response_metadata={"finish_reason": stop}, usage_metadata=counts)
    with pytest.raises(ModelError) as caught:
        create_deep_agent(script(reply)).run("Hi")
    assert caught.value.usage.input_tokens == 7


def test_claude_through_langchain_gets_a_conversation_that_it_takes():
    class Claude(Script):
        model: str = "claude-sonnet-4-6"

    call = AssistantMessage((ToolCall("functions.ls:0", "ls", {}),))
    turn = [call, ToolMessage("functions.ls:0", "ls", (picture(9000, 9), DAMAGED))]
    model = Claude(turns=["Seen."])
    result = create_deep_agent(model).run("Go on", history=[user("Hi"), *turn, *turn])
    first, second = (each for each in model.heard[0] if each.type == "tool")
    assert first.tool_call_id.isalnum() and first.tool_call_id != second.tool_call_id
    assert PIL.Image.open(BytesIO(base64.b64decode(first.content[0]["base64"]))).width == 2000
    assert [each.code for each in result.notices] == ["not-sent"]


@pytest.mark.parametrize("status", [429, 500])
def test_boto3_adds_no_retries_of_its_own(server, status):
    server.answer = lambda body: Failure(status)
    with pytest.raises(ModelError):
        ask(model_for("bedrock", max_retries=2))
    assert len(server.requests) == 3


def test_a_large_image_from_a_file_or_an_mcp_server_is_scaled():
    large = noise().data
    read = {"name": "read_file", "args": {"file_path": "/a.png"}}
    agent = create_deep_agent(ScriptedModel([{"tool_calls": [read]}, {"text": "Noise."}]))
    from_file = agent.run("Look", files={"/a.png": large}).messages[2]
    block = types.ImageContent(data=base64.b64encode(large).decode(), mime_type="image/png")
    for result in from_file, from_mcp(types.CallToolResult(content=[block])):
        (image,) = result.parts
        assert len(image.data) <= 3_750_000 < len(large)
        assert PIL.Image.open(BytesIO(image.data)).size == (1200, 1200)

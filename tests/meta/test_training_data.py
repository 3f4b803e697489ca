"""An export holds what the model was sent and what it answered. The server is a loopback one."""

import io
import json

import pytest
from msgspec.structs import replace

from forkback import ForkbackError, Middleware, create_deep_agent, wrap_model_call
from forkback.meta import export, rollouts
from forkback.models import ProviderModel
from forkback.testing import ScriptedModel
from forkback.trace.messages import AssistantMessage, Text, UserMessage
from tests.meta.test_export import harbor_accepts
from tests.models.fake_provider import FakeProvider, Reply
from tests.support.agents import DONE, Recording, steps, use

TRUE = ("execute", '{"command": "true"}')


@pytest.fixture
def server():
    with FakeProvider() as fake:
        yield fake


def served(server, provider="openai-chat", **options):
    return ProviderModel(f"{provider}:mine", base_url=f"{server.url}/v1", **options)


def lines(branch):
    export(branch.repo, branch, file := io.BytesIO(), format="jsonl")
    return [json.loads(line) for line in file.getvalue().splitlines()]


def agent_steps(branch, path):
    export(branch.repo, branch, path)
    assert harbor_accepts(path)
    return [step for step in json.loads(path.read_text())["steps"] if step["source"] == "agent"]


@pytest.mark.prefix_moves("the middleware rewrites each request")
def test_it_holds_what_reached_the_server_and_what_came_back(server, main, tmp_path):
    @wrap_model_call
    async def redact(request, handler):
        if request.turn == 2:
            return AssistantMessage((Text("Nobody was asked."),))
        messages = [UserMessage((Text("[redacted]"),)), *request.messages[1:]]
        reply = await handler(request.override(messages=messages, tools=request.tools[-7:]))
        return replace(reply, parts=(Text("Edited."), *reply.tool_calls))

    class Innermost(Middleware):
        def wrap_model_request(self, request, handler):
            return handler(request.override(system=f"Turn {request.turn}."))

    server.replies = [Reply("First", [TRUE]), Reply("Second", [TRUE])]
    create_deep_agent(served(server), middleware=[redact, Innermost()]).run("secret", branch=main)
    turns = lines(main)
    assert [turn["completion"][0]["content"] for turn in turns] == ["First", "Second"]
    for turn, body in zip(turns, server.requests, strict=True):
        for key, field in ("prompt", "messages"), ("tools", "tools"):
            gist = [
                [each.get("content") or each["function"]["name"] for each in side]
                for side in (turn[key], body[field])
            ]
            assert gist[0] == gist[1]
    assert "secret" not in json.dumps(turns)
    assert steps(main, "model")[1].event.sent.messages[1:] == ((1, 3),)

    first, _, made_up = agent_steps(main, tmp_path / "run.json")
    assert first["extra"]["exchange"]["prompt"] == turns[0]["prompt"]
    assert made_up["llm_call_count"] == 0


def test_token_ids_reasoning_and_truncation_are_kept(server, main, tmp_path):
    prompts = [[1, 2, 3], [1, 2, 3, 4, 5], [1, 9]]
    server.replies = [
        Reply("abc", [TRUE], thinking="Hm.", prompt_ids=prompts[0]),
        Reply("abc", [TRUE], prompt_ids=prompts[1]),
        Reply("abc", prompt_ids=prompts[2], stop="length"),
        Reply("def", prompt_ids=prompts[2]),
    ]
    result = create_deep_agent(served(server, price=(2, 10, 1))).run("Go", branch=main)
    assert result.usage.cost == pytest.approx(4 * (400 * 2 + 50 * 10 + 600 * 1) / 1e6)
    turns = lines(main)
    assert [turn["prompt_token_ids"] for turn in turns] == [*prompts, prompts[2]]
    assert (turns[0]["completion_token_ids"], turns[0]["logprobs"]) == ([1, 2], [-0.25, -0.5])
    assert [turn["truncated"] for turn in turns] == [False, False, True, False]
    assert turns[0]["completion"][0]["reasoning_content"] == "Hm."
    assert turns[1]["prompt"][2]["reasoning_content"] == "Hm."
    assert server.requests[1]["messages"][2]["reasoning_content"] == "Hm."
    second = steps(main, "model")[1]
    assert second.event.tokens.prompt_ids == (4, 5) and second.event.sent is None

    first, middle, last, _ = agent_steps(main, tmp_path / "run.json")
    assert first["reasoning_content"] == "Hm." and last["extra"]["truncated"]
    assert middle["metrics"]["prompt_token_ids"] == prompts[1]

    elsewhere = main.repo.branch("elsewhere")
    elsewhere.pick(second)
    assert lines(elsewhere)[0]["prompt_token_ids"] is None

    server.replies = [Reply("abc", prompt_ids=[1])]
    create_deep_agent(served(server, "openai")).run("Again", branch=main)
    assert lines(main)[-1]["logprobs"] == [-0.25, -0.5]


def test_rollouts_of_different_prompts_never_share_a_group(main):
    agent = create_deep_agent(ScriptedModel([DONE]))
    trees = (rollouts(agent, prompt, branch=main, k=2, check="true") for prompt in "AB")
    one, other = ({turn["group"] for turn in lines(tree.branch)} for tree in trees)
    assert len(one) == len(other) == 1 and one != other


def test_an_agent_can_have_only_the_named_tools_and_prompt(main):
    def mine() -> str:
        return "mine"

    model = Recording(use("execute", command="echo ran"), DONE)
    agent = create_deep_agent(model, [mine], system_prompt="Mine.", builtin_tools=["execute"])
    assert agent.run("Go", branch=main).messages[2].text == "ran"
    assert {request.system for request in model.requests} == {"Mine."}
    assert [tool["function"]["name"] for tool in lines(main)[1]["tools"]] == ["execute", "mine"]

    empty = create_deep_agent(ScriptedModel([DONE]), builtin_tools=[]).run("Go").branch
    (turn,) = lines(empty)
    assert (turn["prompt"], turn["tools"]) == ([{"role": "user", "content": "Go"}], [])
    assert len(agent.override(builtin_tools=None).run("Go").messages) == 4
    with pytest.raises(ForkbackError, match=r"no built-in tool 'bash'.*execute"):
        create_deep_agent(model, builtin_tools=["bash"])


def test_the_command_line_has_budgets_and_a_price(server, cli):
    server.answer = lambda _: Reply(calls=[TRUE])
    flags = ["--price", "1000,0", "--budget-cost", "1.5"]
    done = cli("run", "-m", "openai-chat:mine", *flags, "Go", env=server.environment(), status=3)
    assert "limit on cost is 1.5" in done.stderr and "forkback resume main" in done.stderr
    assert len(server.requests) == 2
    assert "0.2,0.6" in cli("run", "--price", "cheap", "Go", status=2).stderr
    with pytest.raises(ForkbackError, match="two or three numbers"):
        served(server, price=(1, -1))

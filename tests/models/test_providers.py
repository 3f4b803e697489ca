"""The real provider layer and SDKs, against a loopback server that plays the paid service."""

import asyncio
import base64
import gc
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from forkback.models import ProviderModel
from forkback.models.resolve import resolve_model
from forkback.trace.messages import AssistantMessage, Image, Text, UserMessage
from tests.models.fake_provider import MODELS, Failure, Reply, signature_of
from tests.models.talk import ask, history_of, request, results, user

PNG = Image("image/png", b"\x89PNG\r\n\x1a\npixels")


def stored(message: AssistantMessage) -> AssistantMessage:
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=AssistantMessage)


def test_text_streams_and_usage_is_priced(server, wire):
    server.replies = [Reply("Hello, 世界")]
    heard = []
    answer = ask(resolve_model(MODELS[wire]), on_text=heard.append)
    assert heard == ["Hell", "o, 世界"]
    assert (answer.text, answer.model) == ("Hello, 世界", MODELS[wire])
    usage = answer.usage
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (1000, 600, 50)
    assert 0 < usage.cost < 0.01
    assert "Be brief." in json.dumps(server.requests[0])
    assert "test-key" in json.dumps(server.headers[0])


def test_cost_counts_cached_tokens_at_their_own_price(server):
    cost = ask(resolve_model("anthropic:claude-sonnet-4-6")).usage.cost
    assert cost == pytest.approx((400 * 3 + 600 * 0.3 + 50 * 15) / 1e6)


def test_tool_calls_and_their_results_go_round(server, wire):
    model = resolve_model(MODELS[wire])
    server.replies = [Reply("On it", [("add", '{"n": 1}'), ("add", '{"n": 2}')])]
    answer = ask(model)
    assert [(call.name, call.args) for call in answer.tool_calls] == [
        ("add", {"n": 1}),
        ("add", {"n": 2}),
    ]
    ask(model, user("Hi"), answer, *results(answer, Text("it broke"), is_error=True))
    sent = json.dumps(history_of(server.requests[1]))
    assert all(sent.count(f'"{call.id}"') == 2 for call in answer.tool_calls)
    assert sent.count("it broke") == 2
    assert "error" in sent


def test_calls_keep_their_arguments_when_a_responses_stream_has_no_item_ids(server):
    server.replies = [Reply(calls=[("add", '{"n": 1}'), ("add", '{"n": 2}')], item_ids=False)]
    answer = ask(resolve_model(MODELS["responses"]))
    assert [call.args for call in answer.tool_calls] == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("wire", ["anthropic", "responses", "chat"])
@pytest.mark.parametrize("args", ['{"n": ', "[1]", '{"n": 123456789012345678901234567890}'])
def test_arguments_that_are_no_storable_object_stay_text(server, wire, args):
    model = resolve_model(MODELS[wire])
    server.replies = [Reply(calls=[("add", args)])]
    answer = stored(ask(model))
    assert answer.tool_calls[0].args == args
    assert ask(model, user("Hi"), answer, *results(answer)).text == "ok"


@pytest.mark.parametrize("wire", ["anthropic", "responses", "google"])
def test_signed_thinking_goes_back_verbatim_after_storage(server, wire):
    server.replies = [Reply(calls=[("add", "{}")], thinking="Let me see.")]
    answer = stored(ask(resolve_model(MODELS[wire])))
    assert answer.text == ""
    ask(resolve_model(MODELS[wire]), user("Hi"), answer, *results(answer))
    history = history_of(server.requests[1])
    assert f'"{signature_of("Let me see.")}"' in json.dumps(history)
    if wire == "anthropic":
        assert history[1]["content"][:2] == [
            {
                "type": "thinking",
                "thinking": "Let me see.",
                "signature": signature_of("Let me see."),
            },
            {"type": "redacted_thinking", "data": "redacted-bytes"},
        ]


def test_a_branch_can_change_provider_and_leaves_thinking_behind(server, wire):
    server.replies = [Reply("On it", [("add", "{}")], thinking="private")]
    answer = ask(resolve_model("anthropic:claude-haiku-4-5"))
    ask(resolve_model(MODELS[wire]), user("Hi"), answer, *results(answer))
    sent = json.dumps(server.requests[1])
    assert "On it" in sent
    assert "private" not in sent
    assert signature_of("private") not in sent


def test_images_reach_the_model_from_tools_and_users(server, wire):
    model = resolve_model(MODELS[wire])
    server.replies = [Reply(calls=[("add", "{}")])]
    question = UserMessage((Text("Like this"), PNG))
    answer = ask(model, question)
    ask(model, question, answer, *results(answer, PNG))
    assert json.dumps(server.requests[1]).count(base64.b64encode(PNG.data).decode()) == 2


def test_an_image_that_the_server_refuses_is_left_out_and_named(server, wire, caplog):
    model = resolve_model(MODELS[wire])
    server.replies = [Reply(calls=[("add", "{}")]), Failure(400, "Could not process image")]
    answer = ask(model)
    assert ask(model, user("Hi"), answer, *results(answer, PNG)).text == "ok"
    assert "An image was left out" in json.dumps(server.requests[2])
    assert "Leaving the images out" in caplog.text


def test_empty_turns_and_results_are_never_sent_as_empty_blocks(server):
    model = resolve_model(MODELS["anthropic"])
    server.replies = [Reply(calls=[("add", "")]), Reply()]
    call = ask(model)
    history = [user("Hi"), call, *results(call, Text(""))]
    ask(model, *history, ask(model, *history), user("Well?"))
    sent = server.requests[2]["messages"]
    assert [message["role"] for message in sent] == ["user", "assistant", "user"]
    assert '""' not in json.dumps(sent)


def test_ollama_and_other_servers_need_no_key_and_have_no_price(server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    for name in ("ollama:mine:8b", "openai-chat:mine"):
        model = resolve_model(name)
        answer = ask(model)
        assert (answer.text, answer.usage.cost, model.context_window) == ("ok", None, None)
    assert [body["model"] for body in server.requests] == ["mine:8b", "mine"]


def test_settings_reach_the_server(server):
    model = ProviderModel(
        MODELS["anthropic"], api_key="other-key", settings={"max_tokens": 99}, context_window=5000
    )
    ask(model)
    assert (server.requests[0]["max_tokens"], model.context_window) == (99, 5000)
    assert "other-key" in json.dumps(server.headers[0])


def test_a_known_model_has_a_context_window(server, wire):
    assert resolve_model(MODELS[wire]).context_window >= 200_000


@pytest.mark.filterwarnings("error")
def test_one_model_serves_many_loops_and_threads_and_leaks_no_socket(server, wire):
    model = resolve_model(MODELS[wire])
    server.answer = lambda body: Reply(json.dumps(history_of(body)[-1]))

    async def two_at_once(word):
        asked = (model.respond(request(user(f"{word}{n}")), print) for n in (1, 2))
        return [answer.text for answer in await asyncio.gather(*asked)]

    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda word: asyncio.run(two_at_once(word)), "pqwxyz")
        for word, (first, second) in zip("pqwxyz", answers, strict=True):
            assert f"{word}1" in first
            assert f"{word}2" in second
    gc.collect()


def test_only_the_needed_sdk_is_loaded_and_only_when_used(server):
    program = """if True:
        import asyncio, sys
        from forkback.models import ModelRequest
        from forkback.models.resolve import resolve_model
        from forkback.trace.messages import Text, UserMessage
        libraries = {"pydantic_ai", "anthropic", "openai", "google.genai"}
        model = resolve_model("anthropic:claude-sonnet-4-6")
        print(sorted(libraries & set(sys.modules)))
        asyncio.run(model.respond(ModelRequest("", [UserMessage((Text("Hi"),))]), print))
        print(sorted(libraries & set(sys.modules)))
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[]", "o", "k", "['anthropic', 'pydantic_ai']"]
    assert done.stderr == ""

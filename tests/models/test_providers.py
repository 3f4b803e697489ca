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

from forkback import create_deep_agent
from forkback.errors import UsageError
from forkback.models import ModelError, ProviderModel
from forkback.models.resolve import resolve_model
from forkback.trace.messages import AssistantMessage, Text, UserMessage
from tests.models.fake_provider import MODELS, Failure, Reply, signature_of
from tests.models.talk import ask, history_of, model_for, picture, request, results, user

PNG = picture()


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
    assert "Left out 1 of 1 images" in caplog.text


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


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("wire", "path", "header"),
    [
        ("openrouter", "/api/v1/chat/completions", "authorization"),
        ("azure", "/openai/deployments/gpt-4.1/chat/completions?api-version=2025", "api-key"),
        ("bedrock", "/model/us.anthropic.claude-sonnet-4-6/converse-stream", "authorization"),
        ("vertex", "/publishers/google/models/gemini-3.8-flash:stream", "x-goog-api-key"),
        ("claude on vertex", "/projects/project/locations/global/publishers/", "authorization"),
    ],
)
def test_each_cloud_is_asked_at_its_own_path_with_its_own_credentials(server, wire, path, header):
    model = model_for(wire)
    usage = ask(model).usage
    assert path in server.paths[0]
    assert "test-key" in server.headers[0][header]
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (1000, 600, 50)
    assert usage.cost and model.context_window


def test_another_provider_reads_its_own_variables(server, monkeypatch):
    with pytest.raises(ModelError, match=r"needs a key\. Set DEEPSEEK_API_KEY"):
        resolve_model("deepseek:deepseek-chat")
    monkeypatch.setenv("DEEPSEEK_API_KEY", "deep-key")
    monkeypatch.setenv("DEEPSEEK_BASE_URL", server.url)
    ask(resolve_model("deepseek:deepseek-chat"))
    assert server.headers[0]["authorization"] == "Bearer deep-key"


def test_anthropics_token_is_sent_as_a_bearer_and_chooses_the_model(server, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "my-token")
    ask(resolve_model(None))
    assert server.headers[0]["authorization"] == "Bearer my-token"
    assert "x-api-key" not in server.headers[0]


@pytest.mark.parametrize(
    ("wire", "tool", "sent"),
    [
        ("anthropic", {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}, ": 3"),
        ("responses", {"type": "web_search_preview"}, '"web_search"'),
        ("responses", {"type": "code_interpreter", "container": {"type": "auto"}}, "interpreter"),
        ("google", {"google_search": {}}, "googleSearch"),
    ],
)
def test_a_dict_among_the_tools_is_run_by_the_provider(server, wire, tool, sent):
    server.replies = [Reply(calls=[("ls", "{}")])]
    agent = create_deep_agent(MODELS[wire], [tool], builtin_tools=["ls"]).with_middleware()
    agent.run("Search")
    assert [json.dumps(body["tools"]).count(sent) for body in server.requests] == [1, 1]


@pytest.mark.parametrize("tool", ["browse", {"type": "web_search", "depth": 1}, {"name": "f"}, 5])
def test_an_unknown_provider_tool_is_refused_at_once(server, tool):
    with pytest.raises(UsageError, match="web_search"):
        model_for("anthropic", provider_tools=[tool])


def test_a_providers_search_outlasts_a_pause_and_goes_back_only_to_its_model(server):
    model = model_for("anthropic", provider_tools=["web_search"])
    server.replies = [Reply(search="call", stop="pause"), Reply("Found", search="result")]
    answer = stored(ask(model))
    assert (answer.text, answer.tool_calls, answer.usage.output_tokens) == ("Found", [], 100)
    for asked in (model, model_for("chat")):
        ask(asked, user("Hi"), answer, user("More"))
    kinds = [block["type"] for block in server.requests[2]["messages"][1]["content"]]
    assert kinds == ["server_tool_use", "web_search_tool_result", "text"]
    assert [json.dumps(body).count("sealed") for body in server.requests[2:]] == [1, 0]

"""Providers that fail, played by a loopback server."""

import asyncio
import socket
import traceback

import pytest

from forkback.models import ContextOverflowError, ModelError, ProviderModel
from forkback.models._client import RESTART_NOTICE
from forkback.models.resolve import resolve_model
from tests.models.fake_provider import MODELS, Failure, Reply
from tests.models.talk import ask, request


@pytest.fixture
def waits(monkeypatch, server) -> list[float]:
    """The delays between attempts, which are noted and not waited."""
    monkeypatch.setattr("forkback.models._failures.FIRST_DELAY", 1)
    noted, sleep = [], asyncio.sleep

    async def note(seconds):
        if seconds:
            noted.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", note)
    return noted


def test_passing_failures_are_retried_with_growing_delays(server, wire, waits, caplog):
    server.replies = [Failure(429), Failure(500), Failure(503), Reply("at last")]
    assert ask(resolve_model(MODELS[wire])).text == "at last"
    assert waits == pytest.approx([1, 2, 4], rel=0.25)
    assert caplog.text.count("Trying again") == 3


def test_retry_after_is_obeyed_unless_it_is_very_long(server, wire, waits):
    server.replies = [Failure(429, headers={"retry-after": wait}) for wait in ("17", "3600")]
    with pytest.raises(ModelError, match="Try again in 3600 s"):
        ask(resolve_model(MODELS[wire]))
    assert waits == [17]


def test_retries_end(server, wire):
    server.answer = lambda body: Failure(500, "Oh\x1b[2J\nno " + "x" * 5000)
    with pytest.raises(ModelError, match=r"HTTP 500: Oh \[2J no x+\)\. Try again later") as caught:
        ask(ProviderModel(MODELS[wire], max_retries=2))
    assert len(server.requests) == 3
    assert len(str(caught.value)) < 450


@pytest.mark.parametrize("how", ["abruptly", "cleanly", "silent"])
def test_a_cut_stream_starts_again_and_the_listener_is_told(server, wire, how):
    model = ProviderModel(MODELS[wire], timeout=2 if how == "silent" else 30)
    assert model.context_window  # Loads the SDK, which is not to count as silence.
    server.replies = [Reply("Half", [("add", "{}")], cut=how), Reply("Whole")]
    heard = []
    answer = ask(model, on_text=heard.append)
    assert "".join(heard) == f"Half{RESTART_NOTICE}Whole"
    assert (answer.text, answer.tool_calls) == ("Whole", [])


def test_a_server_that_sends_nothing_is_given_up(server):
    server.answer = lambda body: Reply(wait_for=server.closing)
    with pytest.raises(ModelError, match=r"sent nothing for 0\.1 s.*is running"):
        ask(ProviderModel(MODELS["chat"], timeout=0.1))


def test_an_empty_stream_is_no_answer(server, wire):
    server.replies = [Reply(cut="cleanly"), Reply("Whole")]
    assert ask(resolve_model(MODELS[wire])).text == "Whole"


def test_a_server_that_is_down_is_named(server, wire):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ModelError, match=f"server at {address} is running") as caught:
            ask(ProviderModel(MODELS[wire], base_url=f"http://me:hunter2@{address}"))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("status", [401, 403, 400])
def test_no_error_shows_the_key(server, wire, status):
    server.replies = [Failure(status, "Incorrect API key provided: test-key")]
    with pytest.raises(ModelError) as caught:
        ask(resolve_model(MODELS[wire]))
    assert "test-key" not in "".join(traceback.format_exception(caught.value))
    assert len(server.requests) == 1
    if status == 401:
        assert "refused the key. Set " in str(caught.value)
        assert "_API_KEY" in str(caught.value)


@pytest.mark.parametrize(
    ("wire", "failure"),
    [
        ("anthropic", Failure(400, "prompt is too long: 9 tokens > 8 maximum")),
        ("anthropic", Failure(413, "Request exceeds the maximum size", "request_too_large")),
        ("responses", Failure(400, "Your input is too large", "context_length_exceeded")),
        ("chat", Failure(400, "This model's maximum context length is 8 tokens")),
        ("chat", Failure(400, "request (9 tokens) exceeds the available context size (8 tokens)")),
        (
            "google",
            Failure(
                400,
                "The input token count (9) exceeds the maximum number of tokens allowed (8).",
                "INVALID_ARGUMENT",
            ),
        ),
    ],
)
def test_overflow_has_its_own_error(server, wire, failure):
    server.replies = [failure]
    with pytest.raises(ContextOverflowError):
        ask(resolve_model(MODELS[wire]))


@pytest.mark.parametrize(
    ("name", "failure", "remedy"),
    [
        ("anthropic:claude-nope", Failure(404, "model: claude-nope"), "Check the model's name"),
        ("ollama:nope", Failure(404, "model not found"), "ollama pull nope"),
        ("openai:mine", Failure(404, "Not Found"), "use openai-chat:mine"),
        ("openai:mine", Failure(429, "No credit", "insufficient_quota"), "credit and spending"),
        ("openai-chat:mine", Failure(400, "Bad temperature"), "Bad temperature.*settings"),
    ],
)
def test_lasting_failures_name_the_remedy_at_once(server, name, failure, remedy):
    server.replies = [failure]
    with pytest.raises(ModelError, match=remedy):
        ask(resolve_model(name))
    assert len(server.requests) == 1


def test_a_server_that_rejects_the_cache_key_is_asked_without_it(server):
    server.replies = [Failure(400, "property 'prompt_cache_key' is unsupported")]
    model = resolve_model("openai-chat:mine")
    assert ask(model).text == ask(model).text == "ok"
    assert ["prompt_cache_key" in body for body in server.requests] == [True, False, False]


def test_a_proxy_variable_that_cannot_be_used_gives_a_model_error(server, monkeypatch):
    monkeypatch.setenv("all_proxy", "gopher://me:hunter2@127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(ModelError, match=r"could not be set up.*proxy") as caught:
        _ = resolve_model(MODELS["chat"]).context_window
    assert "hunter2" not in str(caught.value)


def test_a_server_of_another_kind_gives_a_model_error(server, wire):
    server.answer = lambda body: Failure(200, "Welcome to my home page")
    with pytest.raises(ModelError):
        ask(resolve_model(MODELS[wire]))


def test_a_fault_in_the_listener_is_not_blamed_on_the_provider(server, wire):
    def on_text(text):
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        ask(resolve_model(MODELS[wire]), on_text=on_text)


def test_a_cancelled_request_ends_at_once_and_the_model_still_works(server, wire):
    model = resolve_model(MODELS[wire])
    server.replies = [Reply("Half", cut="silent")]

    async def cancel_midway():
        task = asyncio.create_task(model.respond(request(), lambda text: task.cancel()))
        with pytest.raises(asyncio.CancelledError):
            await task
        return await model.respond(request(), print)

    assert asyncio.run(cancel_midway()).text == "ok"

"""The context window of a model that a server of the user's own runs."""

import pytest

from forkback import create_deep_agent
from forkback.models import ContextOverflowError, ProviderModel
from tests.models.fake_provider import Reply
from tests.models.talk import ask, user

OLLAMA = {"/api/ps": {"models": [{"name": "qwen3:latest", "context_length": 4096}]}}


@pytest.mark.parametrize(
    "pages",
    [
        {"/api/ps": {"models": [{"name": "qwen3:latest", "context_length": 40_000}]}},
        {"/props": {"default_generation_settings": {"n_ctx": 40_000}}},
        {"/v1/models": {"data": [{"id": "other"}, {"id": "qwen3", "max_model_len": 40_000}]}},
        {"/api/v0/models": {"data": [{"id": "qwen3", "loaded_context_length": 40_000}]}},
    ],
    ids=["Ollama", "llama.cpp", "vLLM", "LM Studio"],
)
def test_the_server_is_asked(server, pages, caplog):
    server.pages = {"/api/ps": {"models": 5}, "/props": {"n_ctx": "?"}} | pages
    assert ProviderModel("openai-chat:qwen3").context_window == 40_000
    assert not caplog.text


def test_a_window_that_is_set_wins(server, monkeypatch):
    server.pages = OLLAMA
    monkeypatch.setenv("FORKBACK_CONTEXT_WINDOW", "32k")
    assert ProviderModel("ollama:qwen3").context_window == 32_000
    assert ProviderModel("ollama:qwen3", context_window=9).context_window == 9


def test_ollamas_small_window_is_named_once_and_never_overfilled(server, caplog):
    server.pages = OLLAMA
    model = ProviderModel("ollama:qwen3")
    ask(model)
    with pytest.raises(ContextOverflowError, match="OLLAMA_CONTEXT_LENGTH"):
        ask(model, user("word " * 5000))
    assert caplog.text.count("only 4,096 tokens") == len(server.requests) == 1


def test_an_agent_compacts_where_ollama_would_truncate(server):
    def read() -> str:
        """Read."""
        return "word " * 5000

    server.pages, server.replies = OLLAMA, [Reply(calls=[("read", "{}")])]
    done = create_deep_agent("ollama:qwen3", [read]).run("Go")
    assert "compact" in [step.type for step in done.branch.log()]
    assert max(len(str(body)) for body in server.requests) < 4096 * 4.2

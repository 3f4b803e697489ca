"""A real model under llama.cpp, on each wire format that it serves. Run: make test-model

The model is tiny. This proves the formats and the cache, and says nothing about task success.
"""

import os

import pytest

from forkback import create_deep_agent
from forkback.models import ContextOverflowError
from tests.models.local_model import WINDOW, WIRE_FORMATS, is_set_up, llama_server, local_model
from tests.models.talk import ask, user

pytestmark = [pytest.mark.local_model, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def url():
    if not os.environ.get("FORKBACK_TEST_MODEL"):
        pytest.skip("the local model is slow, so only `make test-model` runs it")
    assert is_set_up(), "run scripts/get-local-model first"
    with llama_server() as address:
        yield address


@pytest.mark.parametrize("provider", WIRE_FORMATS)
def test_a_real_model_calls_a_tool_and_reuses_its_cache(url, provider):
    asked = []

    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return f"It is sunny in {city}."

    model = local_model(provider, url)
    agent = create_deep_agent(model, tools=[get_weather])
    result = agent.run("Call get_weather for the city Paris.", max_steps=2)
    assert (asked[0], model.context_window) == ("Paris", WINDOW)
    first, second = (message.usage for message in result.messages if message.role == "assistant")
    assert second.input_tokens > second.cached_tokens >= first.input_tokens > 0
    assert second.output_tokens > 0
    with pytest.raises(ContextOverflowError):
        ask(model, user("word " * WINDOW))

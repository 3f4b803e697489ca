"""Requests of more megabytes than their providers take."""

import base64
import json

import pytest

from forkback import create_deep_agent
from forkback.models import ProviderModel
from forkback.trace.messages import Document, Text, UserMessage
from tests.models.talk import PDF, ask, model_for, noise, picture
from tests.providers.chat_models import CHAT_MODELS, chat_model
from tests.providers.fake_xai import fake_xai


def paper(megabytes: float) -> Document:
    return Document("application/pdf", PDF.data + bytes(int(megabytes * 1e6)))


def holds(body: dict, file) -> bool:
    return base64.b64encode(file.data).decode() in json.dumps(body)


@pytest.mark.parametrize(
    "name", ["anthropic", "claude on vertex", "bedrock", "ChatAnthropic", "ChatBedrockConverse"]
)
def test_the_oldest_images_make_room_and_the_conversation_is_kept(server, main, name):
    model = CHAT_MODELS[name](server.url) if name in CHAT_MODELS else model_for(name)
    agent, images = create_deep_agent(model), [noise(1100, seed) for seed in range(7)]
    first = agent.run(UserMessage((Text("Remember me"), *images)), branch=main)
    assert server.take_refusals()
    assert [notice.code for notice in first.notices] == ["not-sent"]
    assert not agent.run("Go on", branch=main).notices
    assert holds(server.requests[-1], images[-1]) and not holds(server.requests[-1], images[0])
    assert "Remember me" in json.dumps(server.requests[-1])
    assert "compact" not in [step.type for step in main.log()]


@pytest.mark.parametrize(
    ("name", "megabytes"),
    [("anthropic", 25), ("bedrock", 5), ("bedrock", 15), ("ChatAnthropic", 25)],
)
def test_a_document_that_is_too_large_costs_only_itself(server, name, megabytes):
    model = chat_model(name, server) if name in CHAT_MODELS else model_for(name)
    answer = ask(model, UserMessage((picture(), PDF, paper(megabytes))))
    assert server.take_refusals() and len(answer.notices) == 1
    assert holds(server.requests[-1], picture()) and holds(server.requests[-1], PDF)


def test_the_limit_in_xais_own_sdk_is_met_in_the_same_way(server):
    images = [noise(1100, seed) for seed in range(5)]
    with fake_xai(server) as url:
        answer = ask(
            ProviderModel("xai:grok-4", base_url=url, api_key="key"), UserMessage((*images,))
        )
    assert "Left out the oldest 3" in answer.notices[0]

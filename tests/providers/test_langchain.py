"""LangChain's provider packages get the same repairs as Forkback's own providers."""

import json
import warnings

import pytest

from forkback import create_deep_agent
from forkback.models import ContextOverflowError, ModelError, ToolSchema
from forkback.trace.messages import Text, UserMessage
from tests.models.fake_provider import Failure, Reply, signature_of
from tests.models.talk import ADD, PDF, STOP, ask, model_for, picture, results, user
from tests.models.test_any_conversation import AWKWARD_HISTORY, AWKWARD_TOOLS, BROKEN
from tests.models.test_exports import exported
from tests.providers.chat_models import CHAT_MODELS, chat_model

each_package = pytest.mark.parametrize("name", CHAT_MODELS)


@each_package
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_history_with_every_fault_is_accepted_and_loses_nothing(server, name):
    assert ask(chat_model(name, server), *AWKWARD_HISTORY).text == "ok"
    (sent,) = map(json.dumps, server.requests)
    words = ("I speak first", "One", "In between", "First", "Second", "Orphan", "Two", "Three")
    assert [sent.count(word) for word in words] == [1] * len(words)
    with warnings.catch_warnings(action="ignore"):  # Bedrock's package turns the calls into text.
        ask(chat_model(name, server), *AWKWARD_HISTORY, UserMessage((PDF,)), tools=())


@each_package
def test_awkward_tools_are_accepted_and_called_by_their_real_names(server, name):
    model = chat_model(name, server)
    assert not ask(model, tools=AWKWARD_TOOLS).notices
    words = json.dumps(server.requests[0]).split('"')
    (tool,) = {word for word in words if word[:4] == "____"}
    (key,) = {word for word in words if "filter" in word}
    server.replies = [Reply(" ", [(tool, json.dumps({key: "x"}))], thinking="Hm")]
    answer = ask(model, tools=AWKWARD_TOOLS)
    assert [(call.name, call.args) for call in answer.tool_calls] == [("ищи", {"$filter": "x"})]
    turn = [answer, *results(answer, picture())]
    assert not ask(model, user("Hi"), *turn, *turn, tools=AWKWARD_TOOLS).notices
    if name in ("ChatAnthropic", "ChatBedrockConverse", "ChatGoogleGenerativeAI"):
        assert json.dumps(server.requests[-1]).count(signature_of("Hm")) == 1


@each_package
def test_a_bad_tool_and_a_bad_image_cost_only_themselves(server, name):
    bad = ToolSchema("bad", "Bad.", {"properties": {"n": {"type": "string", "maxLength": -1}}})
    question = UserMessage((Text("Look"), picture(), BROKEN, picture(shade=9)))
    model = chat_model(name, server)
    answer = ask(model, question, tools=[ADD, bad, STOP])
    assert server.take_refusals()
    assert "Left out 1 of 3 images" in answer.notices[-1]
    assert not ask(model, question, answer, user("More"), tools=[ADD, bad, STOP]).notices
    assert "Add one." in json.dumps(server.requests[-1])


@each_package
def test_a_full_window_is_told_apart_from_a_rate_limit(server, name):
    server.answer = lambda body: Failure(400, "request (9 tokens) exceeds the context size (8)")
    with pytest.raises(ContextOverflowError):
        ask(chat_model(name, server))
    server.answer = lambda body: Failure(429, "Too many tokens", headers={"retry-after-ms": "1"})
    with pytest.raises(ModelError) as caught:
        ask(chat_model(name, server))
    assert not isinstance(caught.value, ContextOverflowError)


@each_package
def test_a_reply_that_is_no_whole_answer_is_never_the_end(server, name):
    agent = create_deep_agent(CHAT_MODELS[name](server.url))
    server.replies = [Reply(), Reply("Be", stop="length"), Reply("gin")]
    assert agent.run("Go").output == "Begin"
    server.replies = [Reply("No", stop="refusal")]
    with pytest.raises(ModelError, match="refused to answer"):
        agent.run("Go")


@pytest.mark.parametrize("name", [name for name in CHAT_MODELS if "Bedrock" not in name])
def test_a_stream_that_ends_early_is_an_error_for_a_model_that_checks(server, name):
    server.replies = [Reply("Half", cut="cleanly")]
    model = CHAT_MODELS[name](server.url).model_copy(update={"require_finish_signal": True})
    with pytest.raises(ModelError, match="IncompleteStreamError"):
        create_deep_agent(model).run("Go")


def test_a_branch_moves_through_every_package_and_its_export_is_exact(server, workspace, repo):
    (workspace / "wide.png").write_bytes(picture(2400, 8).data)
    calls = [("read_file", json.dumps({"file_path": name})) for name in ("wide.png", "no")]
    models = [make(server.url) for make in CHAT_MODELS.values()]
    branch = repo.branch("main")
    for model in [model_for("anthropic"), *models, model_for("google")]:
        server.replies = [Reply("Look", calls, thinking="Hm"), Reply(calls=calls[:1])]
        limited = create_deep_agent(model).run("Go", branch=branch, max_steps=2)
        assert (limited.status, limited.notices) == ("limit", ())
        branch.exec("echo by hand")
    assert [turn["exact"] for turn in exported(branch)] == [True] * len(server.requests)

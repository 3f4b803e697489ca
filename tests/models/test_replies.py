"""Replies that are no whole answer. None of them ends a run as done."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from forkback import create_deep_agent
from forkback.models import ContextOverflowError, ModelError
from forkback.testing import ScriptedModel
from tests.models.fake_provider import MODELS, Reply
from tests.models.streams import PING_INTERVAL
from tests.models.talk import ask, history_of, model_for

WIRES = [*MODELS, "bedrock"]
ran = []


def launch(target: str = "everything") -> None:
    """Launch."""
    ran.append(target)


def agent_on(wire, **options):
    ran.clear()
    return create_deep_agent(model_for(wire, **options), [launch], builtin_tools=[])


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("empty", [Reply(), Reply(" \n"), Reply(thinking="Hm")])
def test_an_empty_reply_is_followed_up(server, wire, empty):
    server.replies = [empty, Reply("Here")]
    assert agent_on(wire).run("Go").output == "Here"
    assert "Your reply was empty" in json.dumps(history_of(server.requests[1])[-1])


def test_a_model_that_stays_silent_ends_the_run_with_an_error_and_can_be_resumed(main):
    agent = create_deep_agent(ScriptedModel([{}, {}, {}, {"text": "Here"}]))
    with pytest.raises(ModelError, match="empty reply 3 times"):
        agent.run("Go", branch=main)
    assert agent.run(branch=main).output == "Here"


@pytest.mark.parametrize("wire", WIRES)
def test_an_answer_that_is_cut_off_is_continued_and_joined(server, wire):
    server.replies = [Reply(thinking="Hm", stop="length"), Reply("Be", stop="length"), Reply("gin")]
    assert agent_on(wire).run("Go").output == "Begin"


def test_an_answer_that_never_fits_is_reported_and_a_fork_continues_it(server, repo, main):
    server.replies = [Reply(letter, stop="length") for letter in "abc"]
    with pytest.raises(ModelError, match="Raise max_tokens"):
        agent_on("chat").run("Go", branch=main)
    assert agent_on("chat").run(branch=repo.fork(main, "fork")).output == "abcok"
    assert agent_on("chat").run("Something else", branch=main).output == "ok"


@pytest.mark.parametrize("wire", ["anthropic", "responses", "chat", "bedrock"])
@pytest.mark.parametrize("cut", ["", '{"target": "mo'])
def test_a_call_that_is_cut_off_does_not_run(server, wire, cut):
    server.replies = [Reply(calls=[("launch", '{"target": "a"}'), ("launch", cut)], stop="length")]
    done = agent_on(wire).run("Go")
    assert ran == ["a"]
    assert "cut off" in done.messages[3].text


@pytest.mark.parametrize("wire", [*WIRES, "openrouter"])
@pytest.mark.parametrize("text", ["", "I will not"])
def test_a_refusal_is_reported_and_its_calls_do_not_run(server, wire, text):
    server.replies = [Reply(text, [("launch", "{}")] if text else [], stop="refusal")]
    with pytest.raises(ModelError, match="refused to answer"):
        agent_on(wire).run("Go")
    assert (ran, len(server.requests)) == ([], 1)


@pytest.mark.parametrize("wire", ["google", "bedrock"])
def test_a_malformed_call_is_tried_again_and_then_reported(server, wire):
    server.replies = [Reply("Let me", stop="malformed"), Reply("Here")]
    assert agent_on(wire).run("Go").output == "Here"
    server.answer = lambda body: Reply(stop="malformed")
    with pytest.raises(ModelError, match=r"(?i)ended with malformed"):
        agent_on(wire).run("Go")


@pytest.mark.parametrize(("wire", "stop"), [("local", "tool_calls"), ("anthropic", "tool_use")])
def test_a_reply_whose_call_was_lost_is_not_the_answer(server, wire, stop):
    server.replies = [Reply("Let me look", stop=stop), Reply("Here")]
    assert agent_on(wire).run("Go").output == "Here"
    server.answer = lambda body: Reply("Let me look", stop=stop)
    with pytest.raises(ModelError, match=f"ended with {stop} and no call"):
        agent_on(wire).run("Go")


@pytest.mark.parametrize("stop", ["abort", "insufficient_system_resource", "network_error"])
def test_a_reply_that_its_server_gave_up_on_is_tried_again(server, stop):
    server.replies = [Reply("Half", [("launch", "{}")], stop=stop), Reply("Whole")]
    assert (agent_on("local").run("Go").output, ran) == ("Whole", [])


@pytest.mark.parametrize(
    ("stop", "said"), [("sensitive", "refused"), ("model_length", "filled up")]
)
def test_a_servers_own_word_for_an_ending_is_understood(server, stop, said):
    server.replies = [Reply("Half", stop=stop)]
    with pytest.raises(ModelError, match=said):
        ask(model_for("local"))


@pytest.mark.parametrize(
    ("wire", "stop"), [("anthropic", "window"), ("bedrock", "window"), ("local", "length")]
)
def test_a_window_that_fills_during_an_answer_brings_a_compaction(server, wire, stop):
    server.replies = [Reply("Half", stop=stop)]
    with pytest.raises(ContextOverflowError):
        ask(model_for(wire, context_window=1050))
    if stop == "window":
        todo = Reply(calls=[("write_todos", '{"todos": []}')])
        server.replies = [todo, Reply("Half", stop=stop), Reply("Summary"), Reply("Whole")]
        done = create_deep_agent(model_for(wire)).run("Go")
        assert done.output == "Whole"
        assert "compact" in [step.type for step in done.branch.log()]


def test_a_stream_of_only_pings_is_waited_for(server):
    """The wire formats wait together, so that the limit can be long enough for a busy machine."""
    models = [model_for(wire, timeout=PING_INTERVAL * 50) for wire in MODELS]
    assert all(model.context_window for model in models)  # Loads the SDKs, one at a time.
    server.replies = [Reply("At last", pings=60) for _ in models]
    with ThreadPoolExecutor(len(models)) as pool:
        texts = [answer.text for answer in pool.map(ask, models)]
    assert dict(zip(MODELS, texts, strict=True)) == dict.fromkeys(MODELS, "At last")


def piece(arguments, name="read", **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


A, B = '{"n": 1}', '{"n": 2}'
QUIRKS = {
    "one index": [piece(A, index=0, id="a"), piece(B, index=0, id="b")],
    "no index": [piece(A, id="a"), piece(B[:3], id="b"), piece(B[3:], None)],
    "one index and no id": [piece(A, index=0), piece(B, index=0)],
    "one index and one id": [piece(A, index=0, id="a"), piece(B, index=0, id="a")],
    "objects": [piece({"n": 1}, index=0, id="a"), piece({"n": 2}, index=1, id="b")],
    "repeated names, interleaved": [
        piece(text, index=0, id=call_id)
        for call_id, text in (("a", A[:3]), ("b", B[:3]), ("a", A[3:]), ("b", B[3:]), ("b", ""))
    ],
    "a new id in each piece": [
        piece(A[:3], index=0, id="a"),
        piece(A[3:], "", index=0, id="z"),
        piece(B, index=1, id="b"),
    ],
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_streamed_calls_are_told_apart_however_a_server_numbers_them(server, quirk):
    server.replies = [Reply(pieces=QUIRKS[quirk])]
    calls = ask(model_for("local")).tool_calls
    assert [(call.name, call.args) for call in calls] == [("read", {"n": 1}), ("read", {"n": 2})]

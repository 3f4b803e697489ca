"""Each request extends the one before it on the wire, across forks and processes."""

import asyncio
import json
import threading
from itertools import pairwise

import msgspec
import pytest

from forkback import create_deep_agent
from forkback.models import ProviderModel, _client
from forkback.models.resolve import resolve_model
from forkback.trace.messages import Message, Text
from tests.models.fake_provider import MODELS, Failure, Reply, signature_of
from tests.models.talk import ADD, ask, history_of, model_for, picture, request, results, user

STEPS = 50


def blocks_of(body: dict) -> tuple[list[str], list[int]]:
    """A request as a cache sees it: its blocks in order, and how many each breakpoint covers."""
    blocks = [*body["tools"], *body.get("system", [])]
    blocks += [{key: body[key]} for key in ("instructions", "systemInstruction") if key in body]
    for message in history_of(body):
        if "system" in body:  # Anthropic joins the messages of one role.
            blocks += [{"role": message["role"], **block} for block in message["content"]]
        else:
            blocks.append(message)
    marks = [count for count, block in enumerate(blocks, 1) if "cache_control" in block]
    marks += [len(blocks)] * ("cache_control" in body)
    bare = [{k: v for k, v in block.items() if k != "cache_control"} for block in blocks]
    return [json.dumps(block) for block in bare], marks


def converse(server, model, steps: int, calls: int = 1) -> list[list[Message]]:
    """The history after each step of a run with thinking, images, errors and interjections."""

    async def run():
        history, after = [user("Count")], []
        for step in range(steps):
            tool_calls = [("add", f'{{"n": {step}, "a": "é"}}')] * calls if step % 7 != 6 else []
            text = "" if step % 2 and tool_calls else f"Step {step}"
            server.replies = [Reply(text, tool_calls, thinking=f"Thought {step}.")]
            answer = await model.respond(request(*history), lambda text: None)
            part = picture(shade=step) if step % 5 == 3 else Text(f"Got {step}")
            history = [*history, answer, *results(answer, part, is_error=step % 5 == 4)]
            if step % 4 == 2 or not tool_calls:
                history.append(user("Go on"))
            after.append(history)
        return after

    return asyncio.run(run())


def reloaded(history: list[Message]) -> list[Message]:
    return msgspec.msgpack.decode(msgspec.msgpack.encode(history), type=list[Message])


def test_runs_and_their_forks_keep_the_whole_shared_prefix(server, wire):
    after = converse(server, resolve_model(MODELS[wire]), STEPS + 1)
    run = [blocks_of(body)[0] for body in server.requests]
    for earlier, later in pairwise(run):
        assert later[: len(earlier)] == earlier

    for step in (10, 25, 50):
        in_another_process = resolve_model(MODELS[wire])
        ask(in_another_process, *reloaded(after[step - 1]), user("Try another way"))
        fork, _ = blocks_of(server.requests[-1])
        assert fork[:-1] == run[step]
    if wire in ("responses", "chat"):
        assert {body["prompt_cache_key"] for body in server.requests} == {"run-1"}


def test_an_agents_forks_extend_what_the_run_had_sent(server, wire, repo, main):
    server.replies = [Reply(calls=[("ls", "{}")] * 2, thinking=f"Step {n}") for n in range(3)]
    create_deep_agent(MODELS[wire]).run("Look around", branch=main)
    run, steps = [blocks_of(body)[0] for body in server.requests], main.log()[::-1]
    for number, step in enumerate(steps[2:]):  # From the first answer on, and inside each group.
        fork = repo.fork(step, f"fork-{number}")
        create_deep_agent(MODELS[wire]).run("Try another way", branch=fork)
        shared = run[number // 3]
        assert blocks_of(server.requests[-1])[0][: len(shared)] == shared
    assert len({body.get("prompt_cache_key") for body in server.requests}) == 1


def test_a_longer_life_applies_to_every_breakpoint(server):
    converse(server, ProviderModel(MODELS["anthropic"], settings={"cache": "1h"}), 2)
    assert json.dumps(server.requests[1]).count('"ttl": "1h"') == 4


@pytest.mark.parametrize(
    ("wire", "settings", "mark"),
    [
        ("anthropic", {"anthropic_cache_messages": True}, "cache_control"),
        (
            "anthropic",
            {"anthropic_cache": True, "anthropic_cache_instructions": "1h"},
            "cache_control",
        ),
        ("claude on vertex", {}, "cache_control"),
        ("openrouter", {}, "cache_control"),
        ("bedrock", {}, "cachePoint"),
    ],
)
def test_claudes_breakpoints_move_on_and_its_thinking_goes_back(server, wire, settings, mark):
    converse(server, model_for(wire, settings=settings), 6)
    last = server.requests[-1]
    assert mark in last or mark in json.dumps(history_of(last)[-1])
    assert mark not in json.dumps(history_of(last)[1:5])
    assert all(signature_of(f"Thought {step}.") in json.dumps(last) for step in range(5))


def test_reusing_what_was_sent_changes_nothing_on_the_wire(server, wire):
    after = converse(server, resolve_model(MODELS[wire]), 9)
    run = server.requests[1:]
    for history, sent in zip(after, run, strict=False):
        ask(resolve_model(MODELS[wire]), *reloaded(history))
        assert json.dumps(server.requests[-1]) == json.dumps(sent)


def test_only_new_messages_are_converted(server, monkeypatch):
    sizes, convert = [], _client.to_library
    monkeypatch.setattr(
        _client, "to_library", lambda new, *rest: sizes.append(len(new)) or convert(new, *rest)
    )
    converse(server, resolve_model(MODELS["chat"]), 12)
    assert max(sizes) == 4  # The placeholder, an answer, its result and an interjection.


def test_conversations_that_share_a_model_never_mix(server, wire):
    model = resolve_model(MODELS[wire])
    answer = ask(model, user("Start"))
    ask(model, user("Start"), answer, user("Left"))
    server.replies = [Failure(500)]
    ask(model, user("Start"), answer, user("Right"), answer, user("Further"))
    sent = json.dumps(server.requests[-1])
    assert [sent.count(word) for word in ("Start", "Left", "Right", "Further")] == [1, 0, 1, 1]


@pytest.mark.parametrize("calls", [1, 15])
def test_a_fork_from_any_step_finds_an_entry_under_anthropics_rules(server, calls):
    model = resolve_model(MODELS["anthropic"])
    after = converse(server, model, 8, calls)
    run = [blocks_of(body) for body in server.requests]
    for step, history in enumerate(after):
        # Only requests up to this step had been made, had the run stopped here.
        written = {tuple(blocks[:mark]) for blocks, marks in run[: step + 1] for mark in marks}
        ask(model, *history, user("Try another way"))
        blocks, marks = blocks_of(server.requests[-1])
        searched = {size for mark in marks for size in range(max(mark - 19, 1), mark + 1)}
        assert len(marks) <= 4
        assert max(n for n in searched if tuple(blocks[:n]) in written) == len(run[step][0])


@pytest.mark.parametrize("change", ["compaction", "system", "tools"])
def test_claudes_thinking_is_dropped_once_its_prefix_is_rewritten(server, change):
    model = resolve_model(MODELS["anthropic"])
    history = converse(server, model, 3)[-1]
    options = {"system": {"system": "Be long."}, "tools": {"tools": [ADD]}}.get(change, {})
    if change == "compaction":
        history = [user("Summary"), *history[3:]]
    server.replies = [Reply("New", thinking="Afresh.")]
    answer = ask(model, *history, **options)
    ask(resolve_model(model.name), *history, answer, user("More"), **options)
    for body in server.requests[-2:]:
        assert "Thought" not in json.dumps(body)
        assert "Step 2" in json.dumps(body)
    assert signature_of("Afresh.") in json.dumps(server.requests[-1])


@pytest.mark.parametrize("first_fails", [False, True])
def test_forks_that_start_together_wait_for_the_first_to_fill_the_cache(server, wire, first_fails):
    model = resolve_model(MODELS[wire])
    history = converse(server, model, 1)[-1]
    answering, overlapped = threading.Lock(), threading.Event()
    others = threading.Barrier(3, timeout=20)

    def answer(body):
        if not answering.acquire(blocking=False):
            overlapped.set()
            others.wait()  # The rest go together.
            return Reply("ok")
        assert not overlapped.wait(0.3)
        return Failure(400) if first_fails else Reply("ok")

    async def forks():
        asked = (model.respond(request(*history, user(f"Way {n}")), print) for n in range(4))
        return await asyncio.gather(*asked, return_exceptions=True)

    server.answer = answer
    answers = asyncio.run(forks())
    assert sum(isinstance(answer, Exception) for answer in answers) == first_fails
    assert len(server.requests) == 5

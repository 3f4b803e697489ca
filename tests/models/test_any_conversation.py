"""Whatever a conversation holds, the strict server takes it on every wire format."""

import base64
import json
import random
from io import BytesIO

import PIL.Image
import pytest

from forkback import FilesystemBackend, create_deep_agent
from forkback.meta import export
from forkback.models import ModelError, ProviderModel, ToolSchema
from forkback.trace.messages import (
    AssistantMessage,
    Document,
    Image,
    Text,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from tests.models import rules
from tests.models.fake_provider import MODELS, Failure, Reply
from tests.models.talk import (
    ADD,
    PDF,
    STOP,
    ask,
    history_of,
    model_for,
    noise,
    picture,
    results,
    user,
)

BROKEN = Image("image/png", b"no pixels")
TEXT = {"type": "string"}
AWKWARD_SCHEMAS = {
    "union": {
        "anyOf": [
            {"type": "object", "properties": {"id": TEXT, "at": TEXT}, "required": ["id", "at"]},
            {"$ref": "#/$defs/ByName"},
        ],
        "$defs": {"ByName": {"properties": {"name": TEXT, "at": TEXT}, "required": ["name", "at"]}},
    },
    "itself": {"$ref": "#/definitions/N", "definitions": {"N": {"allOf": [{"$ref": "#"}]}}},
    "tree": {"type": "object", "properties": {"child": {"$ref": "#"}}},
    "nodes": {
        "properties": {"n": {"$ref": "#/$defs/Node"}},
        "$defs": {
            "Node": {"type": "object", "properties": {"kids": {"$ref": "#/$defs/Kids"}}},
            "Kids": {"type": "array", "items": {"$ref": "#/$defs/Node"}},
        },
    },
    "no.items": {"type": "object", "properties": {"rows": {"type": "array"}}},
    "no_items": {"properties": {"a": {"anyOf": [{"type": "array", "items": {"type": "array"}}]}}},
    "9 old drafts": {
        "properties": {
            "pair": {"type": "array", "items": [TEXT, {"type": "number"}]},
            "n": {"type": "number", "minimum": 0, "exclusiveMinimum": True, "required": True},
        }
    },
    "sloppy" * 20: {
        "properties": {"a": {"type": "str", "description": None}, "b": {"$ref": "#/no"}, "c": 1},
        "required": ["a", "gone"],
    },
    "ищи": {"properties": {"$filter": TEXT, "page[size]": TEXT}, "required": ["$filter"]},
    "empty": {},
}
AWKWARD_TOOLS = [ToolSchema(name, "", schema) for name, schema in AWKWARD_SCHEMAS.items()]


def said(*parts) -> AssistantMessage:
    return AssistantMessage(parts, "openai-chat:another")


def result(call_id: str, *parts, is_error=False) -> ToolMessage:
    return ToolMessage(call_id, "add", parts, is_error)


AWKWARD_HISTORY = [
    said(Text("I speak first")),
    user("One"),
    user(" "),
    said(Text("\n"), ToolCall("functions.ls:0", "a.b", {}), ToolCall("call_0", "", '{"n": ')),
    result("call_0", Text("")),
    user("In between"),
    result("functions.ls:0", Text(" "), picture(), is_error=True),
    said(
        ToolCall("call_0", "add", {}), ToolCall("call_0", "add", {}), ToolCall("x" * 90, "add", {})
    ),
    result("call_0", Text("First")),
    result("call_0", Text("Second"), PDF),
    result("unasked", Text("Orphan")),
    said(),
    said(Text("Two")),
    said(Text("Three")),
]


def sizes_of_images(body: dict) -> list[tuple[int, int]]:
    blocks = [block for message in body["messages"] for block in message["content"]]
    files = (base64.b64decode(block["source"]["data"]) for block in blocks if "source" in block)
    return [PIL.Image.open(BytesIO(file)).size for file in files]


def test_a_history_with_every_fault_is_accepted_and_loses_nothing(server, any_wire):
    assert ask(model_for(any_wire), *AWKWARD_HISTORY).text == "ok"
    (sent,) = map(json.dumps, server.requests)
    words = ("I speak first", "One", "In between", "First", "Second", "Orphan", "Two", "Three")
    assert [sent.count(word) for word in words] == [1] * len(words)
    ask(model_for(any_wire), *AWKWARD_HISTORY, tools=())


@pytest.mark.parametrize("wire", ["anthropic", "local"])
def test_any_order_of_messages_is_accepted_and_sent_the_same_way_afresh(server, wire):
    chance, model = random.Random(wire), model_for(wire)
    history = []
    for _ in range(25):
        history += chance.sample(AWKWARD_HISTORY, 2)
        ask(model, *history)
    ask(model_for(wire), *history)
    assert server.requests[-1] == server.requests[-2]


def test_a_model_gets_its_own_ids_back_unless_they_repeat(server):
    turn = AssistantMessage((ToolCall("functions.add:0", "add", {}),), "vllm:kimi")
    ask(ProviderModel("vllm:kimi"), user("Hi"), *[turn, *results(turn)] * 2)
    first, second = (
        m["tool_call_id"] for m in server.requests[0]["messages"] if m["role"] == "tool"
    )
    assert first == "functions.add:0" != second


def test_roles_alternate_after_an_exec_and_after_a_step_limit(server, main):
    agent = create_deep_agent(model_for("local"))
    server.replies = [Reply(calls=[("ls", "{}")])]
    assert agent.run("Look", branch=main, max_steps=1).status == "limit"
    agent.run("Never mind", branch=main)
    main.exec("echo hello")
    agent.run("What did I run?", branch=main)
    roles = " ".join(message["role"] for message in server.requests[-1]["messages"])
    assert roles == "system user assistant tool assistant user assistant user"


def test_a_server_that_asks_for_alternating_roles_gets_them_from_then_on(server):
    server.answer = lambda body: next((Failure(500, f) for f in rules.template(body)), Reply("ok"))
    model = model_for("chat")
    assert ask(model, user("A"), user("B")).text == ask(model, user("C"), user("D")).text == "ok"
    assert len(server.requests) == 3


def test_thinking_that_the_server_cannot_verify_is_left_out(server, caplog):
    server.replies = [Reply("Hm", thinking="Secret")]
    answer = ask(model_for("anthropic"))
    server.signed.clear()
    assert ask(model_for("anthropic"), user("Hi"), answer, user("More")).text == "ok"
    assert len(server.take_refusals()) == 1
    assert "Left out the earlier thinking" in caplog.text


def test_awkward_tools_are_accepted_and_called_by_their_real_names(server, any_wire, caplog):
    model = model_for(any_wire)
    ask(model, tools=AWKWARD_TOOLS)
    (name,) = {word for word in json.dumps(server.requests[0]).split('"') if word[:4] == "____"}
    (key,) = {word for word in json.dumps(server.requests[0]).split('"') if "filter" in word}
    server.replies = [Reply(calls=[(name, json.dumps({key: "x"}))], thinking="Hm")]
    answer = ask(model, tools=AWKWARD_TOOLS)
    assert [(call.name, call.args) for call in answer.tool_calls] == [("ищи", {"$filter": "x"})]
    ask(model, user("Hi"), answer, *results(answer), tools=AWKWARD_TOOLS)
    assert not caplog.text


@pytest.mark.parametrize(
    "name",
    [
        *("ollama:qwen3", "vllm:meta-llama/Llama-3.3-70B-Instruct"),
        *("openrouter:google/gemini-3.8-flash", "bedrock:us.amazon.nova-pro-v1:0"),
    ],
)
def test_recursive_tools_reach_a_model_whose_references_are_inlined(server, name):
    tools = [tool for tool in AWKWARD_TOOLS if tool.name in ("itself", "tree", "nodes")]
    assert ask(ProviderModel(name, context_window=32_000), tools=tools).notices == ()
    assert "the form of Node" in json.dumps(server.requests[0])


def test_kinds_that_all_hold_each_other_are_written_out_once(server):
    any_kind = {"anyOf": [{"$ref": f"#/$defs/Kind{n}"} for n in range(10)]}
    kinds = {f"Kind{n}": {"type": "object", "properties": {f"of{n}": any_kind}} for n in range(10)}
    tool = ToolSchema("tree", "", {"properties": {"top": any_kind}, "$defs": kinds})
    ask(ProviderModel("ollama:qwen3", context_window=32_000), tools=[tool])
    assert [json.dumps(server.requests[0]).count(f'"of{n}"') for n in range(10)] == [1] * 10


def test_a_union_at_the_root_keeps_its_arguments_and_says_which_go_together(server):
    ask(model_for("anthropic"), tools=AWKWARD_TOOLS)
    schema = server.requests[0]["tools"][0]["input_schema"]
    assert (list(schema["properties"]), schema["required"]) == (["id", "at", "name"], ["at"])
    assert "(id, at) or (name, at)" in schema["description"]


def test_a_tool_that_is_still_refused_costs_only_itself(server, any_wire, caplog):
    bad = ToolSchema("bad", "Bad.", {"properties": {"n": {"type": "string", "maxLength": "long"}}})
    model = model_for(any_wire)
    assert ask(model, tools=[ADD, bad, STOP]).text == ask(model, tools=[bad, STOP]).text == "ok"
    assert len(server.take_refusals()) == caplog.text.count("Left out the tool bad,") == 1
    assert all(name in json.dumps(server.requests[1]) for name in ("Add one.", "Stop."))


def test_tools_past_a_providers_limit_are_left_out_and_named(server, caplog):
    ask(model_for("chat"), tools=[ToolSchema(f"t{n}", "T.", {}) for n in range(130)])
    assert len(server.take_refusals()) == 1
    assert len(server.requests[1]["tools"]) == 128
    assert "Left out the tools t128, t129," in caplog.text


def test_a_large_image_is_scaled_so_that_twenty_more_can_follow(server):
    ask(model_for("anthropic"), UserMessage((picture(2500, 500), *map(picture, range(1, 21)))))
    assert sizes_of_images(server.requests[0]) == [(2000, 400), *((n, 2) for n in range(1, 21))]


def test_images_of_other_or_misnamed_formats_are_made_right(server, any_wire):
    misnamed = Image("image/png", picture(kind="JPEG").data)
    cut = Image("image/png", picture(2100, 50).data[:60])
    start, rest = picture().data[:33], picture().data[33:]
    bad_checksum = Image("image/png", start + b"\0\0\0\3tEXta\0b0000" + rest)
    others = (picture(kind=kind) for kind in ("GIF", "BMP", "WEBP"))
    ask(model_for(any_wire), UserMessage((bad_checksum, misnamed, *others, cut)))
    assert json.dumps(server.requests[0]).count("An image was left out") == 1


def test_an_image_of_too_many_bytes_is_made_smaller(server):
    ask(model_for("anthropic"), UserMessage((noise(),)))
    assert sizes_of_images(server.requests[0]) == [(1200, 1200)]


@pytest.mark.parametrize("bad", [BROKEN, Document("application/pdf", b"%PDF-1.4 and no more")])
def test_one_bad_attachment_among_many_costs_only_itself(server, wire, bad):
    good = [picture(shade=shade) for shade in range(4)]
    model, question = model_for(wire), UserMessage((good[0], bad, *good[1:]))
    answer = ask(model, question)
    assert server.take_refusals()
    ask(model, question, answer, UserMessage((PDF,)))
    assert json.dumps(server.requests[-1]).count("was left out") == 1
    assert json.dumps(server.requests[-1]).count("image/png") == len(good)


def test_past_the_limit_on_their_number_the_oldest_images_go(server):
    model, question = model_for("anthropic"), UserMessage(tuple(map(picture, range(1, 101))))
    ask(model, question, ask(model, question), UserMessage((picture(101),)))
    assert len(server.take_refusals()) == 1
    assert [width for width, _ in sizes_of_images(server.requests[-1])] == [*range(52, 102)]


def test_bedrock_gets_the_latest_documents_and_one_that_is_read_again(server, main):
    papers = [Document("application/pdf", b"%%PDF-%d %%%%EOF" % n) for n in range(6)]
    agent = create_deep_agent(model_for("bedrock"), builtin_tools=[])
    runs = [agent.run(UserMessage((each,)), branch=main) for each in [*papers, papers[0]]]
    assert [len(run.notices) for run in runs] == [0, 0, 0, 0, 0, 1, 0]
    assert "Left out the oldest 3 of the images and documents" in runs[5].notices[0]
    sent = json.dumps(server.requests[-1])
    are_sent = [base64.b64encode(each.data).decode() in sent for each in papers]
    assert are_sent == [True, False, False, True, True, True]
    export(main.repo, main, file := BytesIO(), format="jsonl")
    assert [json.loads(line)["exact"] for line in file.getvalue().splitlines()] == [True] * 7


def test_too_many_copies_of_an_image_cost_only_some_and_only_in_their_conversation(server):
    model = model_for("bedrock")
    ask(model, UserMessage((picture(),) * 21))
    assert len(server.take_refusals()) == 1
    ask(model, *[UserMessage((picture(),) * 11), said(Text("Seen"))] * 2, cache_key="another")
    assert [json.dumps(body).count('"png"') for body in server.requests] == [21, 10, 22]


def test_an_image_is_not_given_up_for_a_refusal_that_had_another_cause(server):
    model, question = model_for("chat"), UserMessage((picture(),))
    server.replies = [Failure(400, "This image model is retired")] * 2
    with pytest.raises(ModelError):
        ask(model, question)
    ask(model, question)
    assert "image/png" in json.dumps(server.requests[-1])


def test_the_agent_reads_a_pdf(server, any_wire, tmp_path):
    (tmp_path / "paper.pdf").write_bytes(PDF.data)
    server.replies = [Reply(calls=[("read_file", '{"file_path": "paper.pdf"}')])]
    files = FilesystemBackend(tmp_path)
    agent = create_deep_agent(model_for(any_wire), backend=files, builtin_tools=["read_file"])
    done = agent.run("Read it")
    assert done.messages[2].parts == (PDF,)
    takes_none = any_wire in ("azure", "local")
    expected = "A document was left out" if takes_none else base64.b64encode(PDF.data)[:12].decode()
    assert expected in json.dumps(history_of(server.requests[1]))


def test_the_strict_server_refuses_what_is_not_repaired(server, wire, monkeypatch):
    monkeypatch.setattr("forkback.models.history.Repair.of", lambda self, messages: messages)
    with pytest.raises(ModelError, match="HTTP 400"):
        ask(ProviderModel(MODELS[wire]), user("Hi"), said(ToolCall("a", "add", {})), user("Well?"))
    assert server.take_refusals()

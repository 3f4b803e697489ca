"""Spans, as OpenTelemetry's own SDK records them. Only the model is scripted."""

import json
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from forkback import Command, create_deep_agent
from forkback.testing import ScriptedModel
from forkback.trace.messages import AssistantMessage, Text, Usage
from tests.support.agents import DONE, call, steps, turn, use

OPT_IN = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@pytest.fixture
def spans(monkeypatch):
    """Gives the finished spans whose names start so, in the order in which they began."""
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # The setter works only once.
    monkeypatch.delenv(OPT_IN, raising=False)

    def named(start=""):
        found = [span for span in exporter.get_finished_spans() if span.name.startswith(start)]
        return sorted(found, key=lambda span: span.start_time)

    return named


class Hosted:
    name, context_window = "bedrock:us.claude-v1:0", None

    async def respond(self, request, on_text):
        if "fail" in request.messages[-1].text:
            raise ValueError("It quotes the secret.")
        return AssistantMessage((Text("Report."),), self.name, Usage(100, 7, 60, 30, 0.5))


def look_up(word: str) -> str:
    with trace.get_tracer("mine").start_as_current_span("query"):
        pass
    raise KeyError(word)


def test_a_run_is_a_tree_of_spans_that_name_their_commits(repo, main, spans):
    helper = {"name": "helper", "description": "d", "system_prompt": "p", "model": Hosted()}
    calls = turn(
        call("execute", command="echo secret > a"),
        call("look_up", word="secret"),
        call("task", description="secret", subagent_type="helper"),
    )
    agent = create_deep_agent(ScriptedModel([calls, DONE]), [look_up], subagents=[helper])
    start = main.head
    with trace.get_tracer("mine").start_as_current_span("request"):
        agent.run("secret", branch=main)

    names = {span.context.span_id: span.name for span in spans()}
    assert {span.name: span.parent and names[span.parent.span_id] for span in spans()} == {
        "request": None,
        "invoke_agent main": "request",
        "chat script": "invoke_agent main",
        "execute_tool execute": "invoke_agent main",
        "execute_tool look_up": "invoke_agent main",
        "query": "execute_tool look_up",
        "execute_tool task": "invoke_agent main",
        "invoke_agent helper": "execute_tool task",
        "chat us.claude-v1:0": "invoke_agent helper",
    }

    def commits(start):
        return [span.attributes["forkback.commit"] for span in spans(start)]

    assert commits("chat script") == [step.id for step in steps(main, "model")]
    assert set(commits("execute_tool")) == {step.id for step in steps(main, "tool")}
    assert repo.fork(commits("execute_tool execute")[0], "then").exec("cat a").output == "secret\n"
    run, subagent = (span.attributes for span in spans("invoke_agent"))
    assert (run["forkback.commit.start"], run["forkback.commit"]) == (start.id, main.head.id)
    assert subagent["forkback.commit"] == repo.resolve(subagent["forkback.branch"]).id
    assert subagent["gen_ai.conversation.id"] == run["gen_ai.conversation.id"]
    assert spans("chat")[0].end_time <= spans("execute_tool")[0].start_time

    (hosted,) = spans("chat us")
    assert hosted.kind == trace.SpanKind.CLIENT
    assert dict(hosted.attributes).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "aws.bedrock"),
        ("gen_ai.response.model", "us.claude-v1:0"),
        ("gen_ai.response.finish_reasons", ("stop",)),
        ("gen_ai.usage.input_tokens", 100),
        ("gen_ai.usage.cache_read.input_tokens", 60),
        ("forkback.cost", 0.5),
    }
    assert [span.name for span in spans() if not span.status.is_ok] == ["execute_tool look_up"]
    assert "secret" not in "".join(span.to_json() for span in spans())


def test_text_is_there_on_request_under_the_names_of_the_conventions(spans, monkeypatch):
    monkeypatch.setenv(OPT_IN, "true")
    model = ScriptedModel([use("look_up", word="é"), DONE])
    create_deep_agent(model, [look_up], system_prompt="Be brief.").run("Define it")
    last, tool = spans("chat")[-1].attributes, spans("execute_tool")[0].attributes
    asked, called, answered = json.loads(last["gen_ai.input.messages"])
    assert asked == {"role": "user", "parts": [{"type": "text", "content": "Define it"}]}
    assert called["parts"][0]["arguments"] == json.loads(tool["gen_ai.tool.call.arguments"])
    assert answered["parts"][0]["response"] == tool["gen_ai.tool.call.result"]
    assert "Be brief." in last["gen_ai.system_instructions"]
    assert spans("invoke")[0].attributes["gen_ai.output.messages"] == last["gen_ai.output.messages"]
    used = {name for span in spans() for name in span.attributes if name.startswith("gen_ai.")}
    assert used <= {name for name in vars(gen_ai_attributes).values() if isinstance(name, str)}


def test_a_pause_is_no_error_and_a_failure_ends_its_spans(spans):
    agent = create_deep_agent(ScriptedModel([use("ls"), DONE]), interrupt_on=["ls"])
    list(agent.stream(Command("approve"), branch=agent.run("go").branch))
    statuses = [span.attributes.get("forkback.status") for span in spans()]
    assert statuses == ["paused", None, "paused", "done", None, None]
    assert all(span.status.is_ok for span in spans())

    with pytest.raises(ValueError, match="secret"):
        create_deep_agent(Hosted()).run("fail")
    assert [span.attributes["error.type"] for span in spans()[-2:]] == ["ValueError"] * 2
    assert "secret" not in "".join(span.to_json() for span in spans())


def test_with_no_provider_nothing_is_imported():
    program = """
import sys
from forkback import create_deep_agent
from forkback.testing import ScriptedModel

agent = create_deep_agent(ScriptedModel([{"tool_calls": [{"name": "ls"}]}, {"text": "done"}]))
agent.run("go")
assert not [name for name in sys.modules if name.startswith("opentelemetry")]
import opentelemetry.trace  # The providers' and MCP's libraries import it for themselves.
agent.run("go")
assert "forkback.agent.spans" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)

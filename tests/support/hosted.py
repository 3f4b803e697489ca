"""The agent that the tests serve. Its model is scripted: it makes the calls in its last prompt."""

import asyncio
import json
import os

from forkback import CompositeBackend, StoreBackend, create_deep_agent, get_stream_writer, tool
from forkback.testing import ScriptedModel
from tests.support.agents import call


def plan(*turns) -> str:
    """A prompt for this model. A turn is a call, a list of calls, or a shell line."""
    calls = [call("execute", command=each) if isinstance(each, str) else each for each in turns]
    return json.dumps([each if isinstance(each, list) else [each] for each in calls])


def gate(path):
    return call("wait_for", path=str(path))


@tool(effect="reversible")
async def wait_for(path: str) -> str:
    """Wait until a file is on the host."""
    get_stream_writer()({"waiting": path})
    while not os.path.exists(path):
        await asyncio.sleep(0.02)
    return "open"


def publish(path: str) -> str:
    """Add a line to a file on the host."""
    with open(path, "a") as file:
        file.write("published\n")
    return "published"


def follow_plan(messages) -> dict:
    """It ends by repeating all else that it was told since the plan."""
    starts = [n for n, m in enumerate(messages) if m.role == "user" and m.text.startswith("[[")]
    if not starts:
        return {"text": messages[-1].text}
    since = list(messages)[starts[-1] + 1 :]
    turns = json.loads(messages[starts[-1]].text)[sum(m.role == "assistant" for m in since) :]
    if turns:
        return {"tool_calls": turns[0]}
    return {"text": "\n".join(m.text for m in since if m.role != "assistant")}


model = ScriptedModel(follow_plan)
plain = create_deep_agent(model, [wait_for])


def __getattr__(name):
    """Made only in the server, as it takes its FORKBACK_HOME."""
    if name != "agent":
        raise AttributeError(name)
    memories = CompositeBackend(routes={"/memories/": StoreBackend()})
    options = {"backend": memories, "memory": True, "interrupt_on": ["publish"]}
    return create_deep_agent(model, [wait_for, publish], **options)

"""What the tests' workers load. The model is scripted: it runs each line of its prompt."""

import os
import time
from pathlib import Path

from msgspec.structs import replace

from forkback import ToolRuntime, create_deep_agent, tool
from forkback.testing import ScriptedModel
from forkback.trace.messages import Usage


@tool
def visit(name: str, runtime: ToolRuntime) -> str:
    """Sign the host's file of that name, and wait for as long as a file NAME.closed is there."""
    path = Path(runtime.context["folder"], name)
    with path.open("a") as file:
        file.write(f"{os.getpid()}\n")
    while path.with_suffix(".closed").exists():
        time.sleep(0.02)
    return "visited"


def _next_line(messages) -> dict:
    said = [each.text for each in messages if each.role == "user" and "<note>" not in each.text]
    lines = said[0].splitlines()[sum(each.role == "assistant" for each in messages) :]
    if not lines:
        return {"text": "+".join(["done", *said[1:]])}
    verb, _, rest = lines[0].partition(" ")
    name, args = (
        ("visit", {"name": rest}) if verb == "visit" else ("execute", {"command": lines[0]})
    )
    return {"tool_calls": [{"name": name, "args": args}]}


class _Priced(ScriptedModel):
    async def respond(self, request, on_text):
        return replace(await super().respond(request, on_text), usage=Usage(90, 10, cost=0.25))


agent = create_deep_agent(_Priced(_next_line), tools=[visit])


def lines_written(branch) -> int:
    return int(branch.exec("wc -l < lines").output)

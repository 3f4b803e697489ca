"""An agent runs into a dead end, takes it back, and keeps only a note.

The model is scripted, so this needs no key. For a real one, pass "anthropic:claude-sonnet-4-6".
"""

import tempfile
from pathlib import Path

from forkback import Repo, create_deep_agent
from forkback.meta import Rewind
from forkback.testing import ScriptedModel


def use(name: str, **args: object) -> dict:
    return {"tool_calls": [{"name": name, "args": args}]}


def script(messages) -> dict:
    last = messages[-1]
    if "arithmetic" in last.text:
        return use("rewind", turn=1, note="The shell cannot add decimals. Use awk.")
    if "Use awk" in last.text:
        program = "awk '{ sum += $1 } END { print sum }' prices"
        return use("write_file", file_path="total.sh", content=program)
    if last.role == "user":
        return use(
            "execute", command="echo 'echo $(( $(paste -sd+ prices) ))' > total.sh; bash total.sh"
        )
    return {"text": "total.sh adds up the prices."}


agent = create_deep_agent(ScriptedModel(script), middleware=[Rewind()])

with tempfile.TemporaryDirectory() as project:
    Path(project, "prices").write_text("10\n2.5\n")
    with Repo.open(project) as repo:
        main = repo.branch("main")
        result = agent.run("Write total.sh, which adds up the prices.", branch=main)
        for message in result.messages:
            print(f"{message.role}: {message.text}")
        print(main.exec("sh total.sh").output, end="")

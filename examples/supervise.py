"""Two workers change the same line, and a supervisor gets both changes in.

The models are scripted, so this needs no key. For real ones, pass "anthropic:claude-sonnet-4-6".
"""

import tempfile
from pathlib import Path

from forkback import Repo, create_deep_agent
from forkback.meta import Situation, supervise
from forkback.testing import ScriptedModel


def worker(*commands: str | None):
    """Each command is a turn, and so is each None, at which the worker says that it is done."""
    turns = [
        {"tool_calls": [{"name": "execute", "args": {"command": each}}]}
        if each
        else {"text": "Done."}
        for each in commands
    ]
    return create_deep_agent(ScriptedModel(turns))


def supervisor(situation: Situation) -> None:
    if situation.tool == "execute" and "rm " in situation.args["command"]:
        situation.deny("Edit the file instead.")
    elif situation.kind == "conflict":
        situation.hand_over("polite", "loud")


shout = "sed -i 's/$/ | tr a-z A-Z/' greet.sh"
workers = {
    "polite": (worker("sed -i 's/Hello,/Hello, dear/' greet.sh", None), "Make it polite."),
    "loud": (worker("rm greet.sh", shout, None, shout, None), "Make it loud."),
}

with tempfile.TemporaryDirectory() as project:
    Path(project, "greet.sh").write_text('echo "Hello, $1!"\n')
    with Repo.open(project) as repo:
        main = repo.branch("main")
        result = supervise(workers, supervisor, branch=main)
        for step in reversed(result.decisions.log()):
            if step.type == "note":
                print(step.event.text)
        print(main.exec("sh greet.sh Ada").output, end="")

"""Short ways to script a model, to read a run, and to kill one."""

import multiprocessing
import os
import signal

from forkback import Repo
from forkback.testing import ScriptedModel

DONE = {"text": "done"}


def call(name, /, **args):
    return {"name": name, "args": args}


def turn(*calls):
    return {"tool_calls": list(calls)}


def use(name, /, **args):
    """A turn of one call."""
    return turn(call(name, **args))


class Recording(ScriptedModel):
    """A scripted model that keeps what it was sent."""

    def __init__(self, *turns, **options):
        super().__init__(turns[0] if callable(turns[0]) else turns, **options)
        self.requests = []

    async def respond(self, request, on_text):
        self.requests.append(request)
        return await super().respond(request, on_text)


def results(result) -> list[str]:
    return [message.text for message in result.messages if message.role == "tool"]


def steps(branch, kind):
    """The steps of one type, oldest first."""
    return [commit for commit in reversed(branch.log()) if commit.type == kind]


def die() -> None:
    """Kill the process, if it is the one that `killed` started."""
    if multiprocessing.parent_process():
        os.kill(os.getpid(), signal.SIGKILL)


def killed(workspace, agent, prompt="go", **options) -> Repo:
    """Run on `main` in another process until it calls `die`, and open what it left."""

    def work():
        with Repo.open(workspace) as repo:
            agent.run(prompt, branch=repo.branch("main"), **options)

    process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    return Repo.open(workspace)

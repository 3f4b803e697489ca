"""Who does the work: a real model, or scripts that apply the reference patches."""

from collections.abc import Sequence

from benchmarks.cooperbench.dataset import Feature, Task
from benchmarks.cooperbench.project import PYTHON
from forkback import Agent, create_deep_agent
from forkback.meta import Situation
from forkback.testing import ScriptedModel

_PROMPT = f"""\
You add features to a Python project, and nobody will answer a question. Hidden tests will check \
the names and the behaviour that the task describes. `{PYTHON} -m pytest` runs the project's \
tests. There is no network. Leave your changes in the files, and make no commit."""


class Models:
    def __init__(self, worker: str, supervisor: str | None) -> None:
        self.name = f"{worker} under {supervisor}" if supervisor else worker
        self._worker = create_deep_agent(worker, system_prompt=_PROMPT)
        self.supervisor = create_deep_agent(supervisor or worker)

    def worker(self, task: Task, features: Sequence[Feature]) -> Agent:
        return self._worker


class Reference:
    """It tests the machinery, and its counts say nothing of any model.

    With one feature, a worker applies that feature's patch. With both, or once it has been handed
    the other's work, it applies the task's combined patch, as no script can resolve a conflict.
    """

    name = "reference patches"

    def worker(self, task: Task, features: Sequence[Feature]) -> Agent:
        def script(messages):
            if messages[-1].role == "tool":
                return {"text": "Applied."}
            is_alone = len(features) == 1 and len(messages) == 1
            patch = features[0].reference if is_alone else task.combined
            command = "git checkout -q . && git clean -fdq && git apply .git/reference.patch"
            calls = {
                "write_file": {"file_path": ".git/reference.patch", "content": patch},
                "execute": {"command": f"{command}; rm .git/reference.patch"},
            }
            return {"tool_calls": [{"name": name, "args": args} for name, args in calls.items()]}

        return create_deep_agent(ScriptedModel(script))

    @staticmethod
    def supervisor(situation: Situation) -> None:
        if situation.kind == "conflict":
            (other,) = situation.workers.keys() - {situation.worker}
            situation.hand_over(other, situation.worker)

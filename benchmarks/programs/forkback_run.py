"""One run of Forkback on a stored branch. The twin of peers/deepagents_run.py."""

import os

from benchmarks.programs.agent_task import PROMPT, Task
from forkback import Repo, create_deep_agent
from forkback.testing import ScriptedModel

task = Task.from_arguments()
os.environ.update(FORKBACK_HOME=str(task.store), OPENAI_BASE_URL=task.url, OPENAI_API_KEY="unused")
calls = [{"tool_calls": [{"name": "add_one", "args": {"number": n}}]} for n in range(task.steps)]
model = "openai-chat:instant" if task.url else ScriptedModel([*calls, {"text": "done"}])
agent = create_deep_agent(model, tools=task.tools())
with Repo.open(task.workspace) as repo:
    with task.timed():
        result = agent.run(PROMPT, branch=repo.branch(), max_steps=2 * task.steps + 2)
    task.report(result.output)

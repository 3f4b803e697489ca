"""Three scripted agents try to mend a function, and the one that passes the test is kept."""

import tempfile
from pathlib import Path

from forkback import Repo, create_deep_agent
from forkback.meta import best_of
from forkback.testing import ScriptedModel


def agent_that_writes(expression):
    edit = {"file_path": "area.py", "old_string": "w + h", "new_string": expression}
    turns = [{"tool_calls": [{"name": "edit_file", "args": edit}]}, {"text": f"Now {expression}."}]
    return create_deep_agent(ScriptedModel(turns))


with tempfile.TemporaryDirectory() as project, Repo.open(project) as repo:
    Path(project, "area.py").write_text("def area(w, h):\n    return w + h\n")
    found = best_of(
        [agent_that_writes(each) for each in ("w - h", "w * h", "w ** h")],
        "area() is wrong. Mend it.",
        branch=repo.branch("main"),
        n=3,
        check="python3 -Bc 'from area import area; assert area(2, 3) == 6'",
    )
    for attempt in found.attempts:
        print(f"{attempt.branch}: {attempt}")
    print(repo.diff("main").patch.decode())

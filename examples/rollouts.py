"""A scripted agent tosses two coins in a tree of forks, and each toss gets its advantage."""

import itertools
import json
import tempfile
from pathlib import Path

from forkback import Repo, create_deep_agent
from forkback.meta import export, rollouts
from forkback.testing import ScriptedModel

coins = {}


def toss(messages):
    """Stands in for sampling: those who ask from one place get heads and tails in turn."""
    so_far = tuple(each.text for each in messages if each.role == "tool")
    if len(so_far) == 2:
        return {"text": "Tossed twice."}
    side = next(coins.setdefault(so_far, itertools.cycle(["heads", "tails"])))
    return {"tool_calls": [{"name": "execute", "args": {"command": f"echo {side} | tee -a log"}}]}


with tempfile.TemporaryDirectory() as project, Repo.open(project) as repo:
    tree = rollouts(
        create_deep_agent(ScriptedModel(toss)),
        "Get as many heads as you can.",
        branch=repo.branch("main"),
        k=2,
        at=[0, 1],
        check=lambda fork: fork.exec("cat log").output.count("heads"),
    )
    data = Path(project, "tree.jsonl")
    export(repo, tree.branch, data)
    for turn in map(json.loads, data.read_bytes().splitlines()):
        for call in turn["completion"][0].get("tool_calls", []):
            print(f"advantage {turn['advantage']:+.2f}: {call['function']['arguments']}")

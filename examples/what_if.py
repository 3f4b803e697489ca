"""A tool is at fault in one of two recorded runs. Replays show which mend of it is sound."""

import tempfile

from forkback import Repo, create_deep_agent
from forkback.meta import counterfactual, optimize
from forkback.testing import ScriptedModel


def clerk(messages):
    """Stands in for a model: asks for the item's price, and writes it on the bill."""
    ask = {"name": "price", "args": {"item": messages[0].text}}
    write = {"name": "write_file", "args": {"file_path": "bill", "content": messages[-1].text}}
    call = {1: ask, 3: write}.get(len(messages))
    return {"tool_calls": [call]} if call else {"text": "Billed."}


def price_list(**prices):
    def price(item: str) -> int:
        """Look up a price."""
        return prices[item]

    return price


with tempfile.TemporaryDirectory() as project, Repo.open(project) as repo:
    agent = create_deep_agent(ScriptedModel(clerk), [price_list(tea=3)])
    tea, jam = (agent.run(item, branch=repo.branch(item)).branch for item in ("tea", "jam"))

    print(counterfactual(agent, jam, tools=[price_list(jam=5)], check="grep -x 5 bill"))

    edits = [{"tools": [price_list(jam=5)]}, {"tools": [price_list(tea=3, jam=5)]}]
    found = optimize(agent, {tea: "grep -x 3 bill", jam: "grep -x 5 bill"}, edits)
    for trial in found.trials:
        print(trial.reason)

"""Forkback in one environment with verifiers, which holds mcp and openai at old versions."""

import subprocess
from pathlib import Path

from tests.models.fake_provider import FakeProvider, Reply

PYTHON = Path(__file__).parents[2] / ".cache/verifiers/bin/python"
PROGRAM = """
import sys
import verifiers
import forkback.integrations.mcp
from forkback import ForkbackError, Repo, create_deep_agent
from forkback.models import ProviderModel

with Repo.open(".") as repo:
    for name in ("anthropic:mine", "openai-chat:mine"):
        try:
            agent = create_deep_agent(ProviderModel(name, base_url=sys.argv[1]))
            print(agent.run("Go", branch=repo.branch()).messages[2].text)
        except ForkbackError as error:
            print(error)
"""


def test_all_works_but_openais_models_which_say_why(workspace):
    with FakeProvider() as server:
        server.replies = [Reply(calls=[("execute", '{"command": "echo ran"}')]), Reply("Done.")]
        said = subprocess.check_output(
            [PYTHON, "-c", PROGRAM, server.url], cwd=workspace, text=True
        )
    ran, refusal = said.splitlines()
    assert ran == "ran" and "pydantic-ai-slim[openai]" in refusal, refusal

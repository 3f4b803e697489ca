"""Forkback in one environment with verifiers, which holds mcp and openai at old versions."""

import os
import subprocess
from pathlib import Path

from tests.models.fake_provider import FakeProvider, Reply

PYTHON = Path(__file__).parents[2] / ".cache/verifiers/bin/python"
PROGRAM = """
import asyncio, sys
from verifiers.v1.clients.base import BaseClientConfig, build_async_openai
from forkback.integrations.mcp import oauth
from forkback import ForkbackError, Repo, create_deep_agent
from forkback.models import ProviderModel

with Repo.open(".") as repo:
    for name in ("anthropic:mine", "openai-chat:mine"):
        try:
            agent = create_deep_agent(ProviderModel(name, base_url=sys.argv[1]))
            print(agent.run("Go", branch=repo.branch(name[:6])).messages[2].text)
        except ForkbackError as error:
            print(error)
print("OAuth", oauth.IS_SUPPORTED)

async def ask():
    client = build_async_openai(BaseClientConfig(base_url=sys.argv[1]))
    question = {"model": "mine", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    return [chunk async for chunk in await client.chat.completions.create(**question)]

print("streamed", bool(asyncio.run(ask())))
"""


def run(workspace, **variables):
    """Return what each of the two models did, then the state of OAuth and of verifiers' client."""
    with FakeProvider() as server:
        server.replies = [Reply(calls=[("execute", '{"command": "echo ran"}')]), Reply("Done.")] * 2
        command, env = [PYTHON, "-c", PROGRAM, server.url], os.environ | variables
        return subprocess.check_output(command, cwd=workspace, env=env, text=True).splitlines()


def test_all_works_but_openais_models_which_say_why(workspace):
    ran, refusal, *_ = run(workspace)
    assert ran == "ran" and "is too old for it. Run `pip install -U openai`" in refusal, refusal


def test_both_work_once_openai_and_mcp_are_upgraded(workspace):
    upgrades = str(PYTHON.parents[1] / "upgrades")
    assert run(workspace, PYTHONPATH=upgrades) == ["ran", "ran", "OAuth True", "streamed True"]

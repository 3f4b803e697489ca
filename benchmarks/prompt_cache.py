"""How much of a fork's first request llama.cpp finds in its cache. Exits with 1 on a miss.

Run `scripts/get-local-model`, then `python -m benchmarks.prompt_cache`. It takes minutes, so the
other benchmarks leave it out.
"""

import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.measure import expect
from forkback import Repo, create_deep_agent
from forkback.models import Model, ModelError, ModelRequest
from forkback.testing import ScriptedModel
from forkback.trace.messages import AssistantMessage, Usage
from tests.models.local_model import WIRE_FORMATS, is_set_up, llama_server, local_model

FORK_STEPS = (50, 25, 10)
"""Latest first: the server's one slot holds one sequence, which a fork cuts off at its step."""
TARGET = 0.95


class Steered(ScriptedModel):
    """Sends each request to a real model but plays a script, as a tiny one cannot last 50 steps."""

    def __init__(self, turns: list[dict], real: Model) -> None:
        super().__init__(turns)
        self._real = real

    async def respond(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantMessage:
        with suppress(ModelError):  # It is stopped after one token, which may be no answer.
            await self._real.respond(request, lambda text: None)
        return await super().respond(request, on_text)


def add_one(number: int) -> int:
    """Add one to a number."""
    return number + 1


def first_requests_of_forks(repo: Repo, provider: str) -> Iterator[tuple[int, Usage]]:
    """Each wire format gets a new server, so only the run itself can have filled the cache."""
    last = max(FORK_STEPS)
    calls = [{"tool_calls": [{"name": "add_one", "args": {"number": n}}]} for n in range(last // 2)]
    with llama_server() as url:
        steered = Steered([*calls, {"text": "done"}], local_model(provider, url, max_tokens=1))
        run = create_deep_agent(steered, [add_one]).run("Count up.", branch=repo.branch(provider))
        expect(run.output, "done")
        steps = run.branch.log()[::-1]
        for step in FORK_STEPS:
            fork = repo.fork(steps[step], f"{provider}-{step}")
            agent = create_deep_agent(local_model(provider, url, max_tokens=40), [add_one])
            yield step, agent.run("Stop and say hello.", branch=fork, max_steps=1).usage


def main() -> int:
    providers = sys.argv[1:] or WIRE_FORMATS
    if not is_set_up() or set(providers) - set(WIRE_FORMATS):
        sys.exit(f"{__doc__}\nArguments choose among: {', '.join(WIRE_FORMATS)}.")
    print("| Wire format | Fork at step | Prompt tokens | Cached | Share | Over 95% |")
    print("| --- | --- | --- | --- | --- | --- |")
    logging.disable(logging.WARNING)  # Each steered answer stops early, on purpose.
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), quick=False)
        with bench.repo(bench.workspace(100)) as repo:
            for provider in providers:
                for step, usage in first_requests_of_forks(repo, provider):
                    share = usage.cached_tokens / usage.input_tokens
                    missed |= share <= TARGET
                    print(
                        f"| `{provider}` | {step} | {usage.input_tokens:,} | "
                        f"{usage.cached_tokens:,} | {share:.1%} | "
                        f"{'yes' if share > TARGET else 'NO'} |",
                        flush=True,
                    )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

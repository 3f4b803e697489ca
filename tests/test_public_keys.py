"""Programs read the keys of `--json` and of stream chunks, so one may be added but must never go.

The keys of a step's `event` are in public-surface.txt.
"""

import json

import click
from click.testing import CliRunner

from forkback import ContextLimits, Middleware, create_deep_agent, get_stream_writer
from forkback.cli.group import commands
from tests.support.agents import DONE, Recording, use


def under(prefix: str, names: str) -> str:
    return " ".join([prefix, *(f"{prefix}.{name}" for name in names.split())])


PROCESSES = under("processes", "command memory_lost restarted")
STEP = f"branches event id parents summary time type {PROCESSES}"
REPORT = "notices paths summary"
USAGE = under("usage", "cache_write_tokens cached_tokens cost input_tokens output_tokens")
INTERRUPTS = under("interrupts", "allowed_decisions args description id name subagent")
ATTEMPT = "branch check_output error notices output score status " + under(
    "spent", f"calls seconds {USAGE}"
)
OPAQUE = {"args", "changes", "event", "other_changes"}
"""Their own keys are data."""

COMMANDS = [
    (
        "run --ask delete -m script:model.json go -",
        f"branch head output status {USAGE} {INTERRUPTS}",
    ),
    ("resume main --approve", f"branch head interrupts output status {USAGE}"),
    (
        "run -b tried -m script:model.json --best-of 1 --check true go -",
        f"best head {ATTEMPT} {USAGE} {under('attempts', ATTEMPT)}",
    ),
    ("log busy", STEP),
    ("show busy", f"{STEP} changes other_changes"),
    ("branches", "id name summary unsynced"),
    ("diff main", "notices patch paths"),
    ("replay busy", f"difference differs notices {under('steps', STEP)}"),
    (
        "bisect busy -- test ! -e build.log",
        f"{STEP} good output record {under('probes', 'id passed')}",
    ),
    ("ps", "branch command pid restarted state"),
    ("stop busy", REPORT),
    ("fork main copy", REPORT),
    ("revert copy copy~1", REPORT),
    ("merge main copy", REPORT),
    ("merge busy main", "conflicts"),
    ("discard copy", REPORT),
    ("undo", REPORT),
    ("redo", REPORT),
    ("apply main", REPORT),
    ("sync main", REPORT),
    ("rewind -b tried tried~1", REPORT),
    ("allow --pass-env DATABASE_URL", REPORT),
    ("push ../remote busy", "needs_consent"),
    ("push ../remote main", REPORT),
    ("pull ../remote main", REPORT),
    ("gc", REPORT),
    ("fsck", "problems summary"),
    ("doctor", "detail name status"),
]


def keys(value) -> set[str]:
    """Each key with its path. Those of a list are those of its items."""
    if isinstance(value, list | tuple):
        return {key for item in value for key in keys(item)}
    if not isinstance(value, dict):
        return set()
    return {*value, *(f"{k}.{below}" for k in value.keys() - OPAQUE for below in keys(value[k]))}


def test_the_keys_of_json_output(repo, workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # A search takes SIGTERM for good.
    (workspace / "model.json").write_text(json.dumps([use("delete", file_path="README.md"), DONE]))
    repo.branch("busy").exec("echo edited > README.md; touch build.log; sleep 600 &")
    for line, promised in COMMANDS:
        name, *rest = line.split()
        done = CliRunner().invoke(commands, [name, "--json", *rest], catch_exceptions=False)
        assert done.stdout, done.stderr
        assert keys(json.loads(done.stdout)) == {*promised.split()}, line

    context = click.Context(commands)
    offered = {
        name
        for name in commands.list_commands(context)
        if any("--json" in each.opts for each in commands.get_command(context, name).params)
    }
    assert offered == {line.split()[0] for line, _ in COMMANDS}


def test_the_keys_of_stream_chunks():
    def fetch() -> str:
        """Fetch a lot."""
        get_stream_writer()("fetching")
        return "word " * 4000

    class Marking(Middleware):
        async def before_agent(self, runtime):
            runtime.update(marked=True)

    def play(messages):
        return DONE if len(model.requests) > 3 else use("fetch")

    model = Recording(play)
    agent = create_deep_agent(
        model, [fetch], middleware=[Marking()], context_limits=ContextLimits(window=10_000)
    )
    chunks = list(agent.stream("go"))
    branch = chunks[-1]["data"].branch
    branch.post("more")
    asking = create_deep_agent(Recording(lambda _: use("fetch")), [fetch], interrupt_on=["fetch"])
    chunks += asking.stream(branch=branch)

    update = "agent commit messages"
    promised = [
        *("messages", "messages.agent", "custom", "result", "updates"),
        under("tool_calls", "agent args id name"),
        *(under(f"updates.{source}", update) for source in ("model", "tools", "inbox")),
        under("updates.compaction", update),
        under("updates.middleware", f"{update} marked"),
        under("updates.interrupt", f"{update} interrupts"),
    ]
    assert keys([{each["type"]: each["data"]} for each in chunks]) == {*" ".join(promised).split()}

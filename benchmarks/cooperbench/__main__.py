"""Run CooperBench's click and jinja pairs solo, in parallel and supervised, and print the table."""

import argparse
import asyncio
import shlex
import sys
import time
from pathlib import Path

from benchmarks.cooperbench.dataset import read_tasks
from benchmarks.cooperbench.players import Models, Reference
from benchmarks.cooperbench.project import PYTHON, installed
from benchmarks.cooperbench.results import Results
from benchmarks.cooperbench.scoring import score
from benchmarks.cooperbench.settings import SETTINGS, Attempt
from forkback import ForkbackError
from forkback.errors import UsageError
from forkback.meta import Budget

_INSTALL = (
    f"{shlex.quote(sys.executable)} -m venv .venv && "
    f"{PYTHON} -m pip install -e . pytest pytest-mock"
)
_ERRORS_IN_A_ROW = 3


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cooperbench", description=__doc__)
    add, who = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    add("dataset", type=Path, help="a clone of cooperbench/CooperBench, or its data set")
    who.add_argument("-m", "--model", help="the workers' model")
    who.add_argument("--reference", action="store_true", help="scripts apply the reference patches")
    add("--supervisor", metavar="MODEL", help="the supervisor's model; the workers' by default")
    add("--task", default="", help="only tasks whose name holds this, such as jinja or 2068")
    add("--pairs", type=positive, metavar="N", help="only the first N pairs of each task")
    add("--max-steps", type=positive, default=100, metavar="N", help="model requests a feature")
    add("--out", type=Path, default=Path(".cache/cooperbench"), help="for checkouts and results")
    add("--install", default=_INSTALL, metavar="COMMAND", help="makes .venv, with pytest")
    return parser.parse_args(arguments)


def outcome(attempt: Attempt, setting: str) -> dict:
    began, budget = time.monotonic(), attempt.budget
    try:
        patches = asyncio.run(SETTINGS[setting](attempt))
        seconds = round(time.monotonic() - began, 1)
        attempt.base.repo.stop()
        scored = score(attempt.base, attempt.task, attempt.pair, patches)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    tokens = budget.usage.input_tokens + budget.usage.output_tokens
    spent = {"calls": budget.calls, "tokens": tokens, "cost": budget.usage.cost, "seconds": seconds}
    return {"passed": all(scored.suites), **scored._asdict(), **spent, "branch": attempt.name}


def run(options: argparse.Namespace) -> int:
    tasks = [each for each in read_tasks(options.dataset) if options.task in each.name]
    if not tasks:
        raise UsageError(f"No task's name holds {options.task!r}.")
    players = Reference() if options.reference else Models(options.model, options.supervisor)
    results = Results(options.out / "results.jsonl", players.name, options.max_steps)
    hidden, errors = [options.dataset.resolve(), options.out.resolve()], 0
    try:
        for task in tasks:
            due = [
                (key, pair)
                for pair in task.pairs()[: options.pairs]
                for setting in SETTINGS
                if results.lacks(key := (task.name, f"{pair[0].number}+{pair[1].number}", setting))
            ]
            if not due:
                continue
            with installed(task, options.out / task.name, options.install, hidden) as base:
                for key, pair in due:
                    name = f"{base.name}/{pair[0].number}-{pair[1].number}-{key[2]}"
                    attempt = Attempt(base, name, task, pair, players, options.max_steps, Budget())
                    row = outcome(attempt, key[2])
                    results.add(key, row)
                    verdict = row.get("error") or ("passed" if row["passed"] else "failed")
                    print(*key, verdict, file=sys.stderr)
                    if (errors := errors + 1 if "error" in row else 0) == _ERRORS_IN_A_ROW:
                        raise ForkbackError(f"Stopped after {errors} errors in a row.")
    finally:
        print(results.table(rates=not options.reference))
    return int(not results.is_complete)


def main(arguments: list[str] | None = None) -> int:
    try:
        return run(parse_arguments(arguments))
    except (ForkbackError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())

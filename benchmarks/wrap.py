"""What a wrapped agent's hook costs."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench, write_step
from benchmarks.measure import Row, Series, Stopwatch, Within, expect, sample

# It stands in for Claude Code. It writes a file, and times the hook that records that as a step.
AGENT = """#!/bin/bash
for n in $(seq %d); do
  sleep 0.05
  echo $n > step.txt
  began=$EPOCHREALTIME
  /bin/sh "${CLAUDE_CONFIG_DIR%%/agent/*}"/channel.*/ask <<<'{"hook_event_name": "PostToolUse"}'
  echo $began $EPOCHREALTIME
done
"""


def hook_step(bench: Bench) -> Iterator[Row]:
    """The time that an agent waits for its hook, against an ordinary step."""
    count, agent = bench.count(100), bench.folder() / "claude"
    agent.write_text(AGENT % count)
    agent.chmod(0o755)
    with bench.repo(bench.workspace(100)) as repo:
        command = [Path(sys.executable).with_name("forkback"), "wrap", "--", agent]
        variables = {"HOME": str(bench.folder()), "LC_ALL": "C"}
        variables |= {name: os.environ[name] for name in ("PATH", "FORKBACK_HOME")}
        printed = subprocess.check_output(
            command, cwd=repo.workspace, env=variables, stdin=subprocess.DEVNULL
        )
        expect(len(repo.log()), 1 + count)

        def ordinary_step(stopwatch: Stopwatch) -> None:
            with stopwatch:
                write_step(repo.branch())

        ordinary = Series(sample(ordinary_step, count), name="an ordinary step")
    hooks = [float(end) - float(began) for began, end in map(bytes.split, printed.splitlines())]
    work = "A wrapped agent's hook, with its step"
    yield Row(work, Series(hooks), ordinary, Within(5))


BENCHMARKS = (hook_step,)

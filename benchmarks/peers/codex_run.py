"""Times `codex exec` for one turn. It must run under scripts/offline, beside its model alone."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import Stopwatch, expect, sample
from benchmarks.programs.agent_task import PROMPT
from tests.agents.model import Model
from tests.agents.programs import Codex

codex, workspace, home, count = sys.argv[1:]
expect([name for _, name in socket.if_nameindex()], ["lo"])
model = Model()
variables = {"PATH": os.environ["PATH"], "HOME": home}
variables |= Codex().set_up(Path(home), workspace, model.url)


def one_turn(stopwatch: Stopwatch) -> None:
    model.script("done")
    with stopwatch:
        done = subprocess.run(
            [codex, "exec", "--skip-git-repo-check", PROMPT],
            cwd=workspace,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    expect((done.returncode, done.stdout, done.stderr), (0, "done\n", done.stderr))


print(json.dumps(sample(one_turn, int(count))))

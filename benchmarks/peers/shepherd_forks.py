"""Times shepherd-ai's fork, with no command in it. Usage: shepherd_forks.py WORKSPACE COUNT"""

import json
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import shepherd

from benchmarks.measure import Stopwatch, sample

workspace, count = sys.argv[1], int(sys.argv[2])
subprocess.run([Path(sys.executable).with_name("shepherd"), "init", workspace], check=True)
manager = shepherd.open(workspace, backend="kernel").mg


def trial(stopwatch: Stopwatch) -> None:
    with stopwatch:
        scope = manager.fork(manager.ground, f"fork-{uuid4().hex}", hints={"isolated": True})
    manager.discard(scope)


print(json.dumps(sample(trial, count)))

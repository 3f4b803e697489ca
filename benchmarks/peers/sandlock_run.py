"""Times a command that sandlock confines, on a copy-on-write view of a workspace.

Usage: sandlock_run.py WORKSPACE COMMAND COUNT
"""

import json
import sys
from pathlib import Path

from sandlock import BranchAction, Sandbox

from benchmarks.measure import Stopwatch, expect, sample

workspace, command, count = sys.argv[1], sys.argv[2], int(sys.argv[3])


def trial(stopwatch: Stopwatch) -> None:
    with stopwatch:
        sandbox = Sandbox(
            fs_readable=["/usr", "/bin", "/lib", "/etc"],
            fs_writable=[workspace],
            workdir=workspace,
            cwd=workspace,
            on_exit=BranchAction.ABORT,
        )
        done = sandbox.run(["bash", "-c", command])
    expect((done.stdout, done.stderr), (b"written\n", b""))
    expect([change.path for change in done.changes], ["new.txt"])
    expect(Path(workspace, "new.txt").exists(), False)


print(json.dumps(sample(trial, count)))

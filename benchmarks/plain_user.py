"""The same benchmarks again, as a user with no privileges."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import peers
from benchmarks.measure import Row, Series


def repeat(rows: Sequence[Row], names: Sequence[str], quick: bool) -> list[Row]:
    """Root's `rows`, with the plain user's result added to the first row of each of `names`."""
    with tempfile.TemporaryDirectory(prefix="forkback-plain-", dir="/var/tmp") as folder:
        os.chmod(folder, 0o777)
        given, results = Path(folder, "peers.json"), Path(folder, "samples.json")
        given.write_text(json.dumps(peers.measured_by_root))
        command = [sys.executable, "-m", "benchmarks", "--first-rows"]
        command += ["--peers", given, "--samples", results]
        if quick:
            command.append("--quick")
        subprocess.run(
            [peers.ROOT / "scripts" / "as-plain-user", *command, *names],
            env=os.environ | {"PYTHON": sys.executable},
            stdout=subprocess.DEVNULL,
        )
        records = json.loads(results.read_text())["rows"]
    return [replace(row, as_plain_user=_find(row, records)) for row in rows]


def _find(row: Row, records: Sequence[dict]) -> Row | None:
    against = row.baseline and row.baseline.name
    for record in records:
        baseline = record["baseline"] and Series(**record["baseline"])
        if (record["work"], baseline and baseline.name) == (row.work, against):
            return replace(row, ours=Series(**record["ours"]), baseline=baseline)
    return None

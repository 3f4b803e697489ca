"""Run the benchmarks and print each result against its target. Exits with 1 if any missed."""

import argparse
import compileall
import json
import os
import shutil
import sys
import tempfile
import time
import traceback
from contextlib import closing
from itertools import islice
from pathlib import Path

import forkback
from benchmarks import (
    commands,
    confined,
    files,
    harness,
    images,
    machines,
    meta,
    network,
    peers,
    plain_user,
    portable,
    processes,
    report,
    server,
    viewer,
    workspaces,
    wrap,
)
from benchmarks.bench import Bench
from benchmarks.measure import Row
from benchmarks.peers import ROOT, UnavailableError

BENCHMARKS = {
    benchmark.__name__.replace("_", "-"): benchmark
    for module in (
        files,
        workspaces,
        portable,
        confined,
        commands,
        processes,
        network,
        images,
        harness,
        meta,
        machines,
        server,
        viewer,
        wrap,
    )
    for benchmark in module.BENCHMARKS
}
HEADLINES = (
    *("step-and-fork", "fork-and-revert", "live-fork", "live-head-fork", "stack-overhead"),
    *("image-branch", "agent-steps", "one-turn", "next-turn", "command-line"),
    *("importing", "portable-fork"),
)
"""The benchmarks whose first row is in the manual."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name:25}{each.__doc__}" for name, each in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="benchmarks from the list below; all by default")
    add("--quick", action="store_true", help="take a fifth of the samples and steps")
    add("--samples", type=Path, default=ROOT / ".cache/samples.json", help="file for raw samples")
    add("--first-rows", action="store_true", help="stop each benchmark after its main row")
    add("--root-only", action="store_true", help="repeat nothing as a plain user")
    add("--write-docs", action="store_true", help="run the headlines, and put them in the manual")
    add("--peers", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {min(unknown)}; --help lists them")
    if options.write_docs and (options.quick or options.names):
        parser.error("--write-docs chooses the benchmarks and their samples itself")
    if options.write_docs:
        options.names, options.first_rows = HEADLINES, True
    return options


def run(name: str, bench: Bench, most_rows: int | None, rows: list[Row]) -> bool:
    """Add a benchmark's rows as they come, and return whether it failed."""
    start, failed = time.monotonic(), False
    try:
        with closing(BENCHMARKS[name](bench)) as results:
            rows.extend(islice(results, most_rows))
        outcome = f"{time.monotonic() - start:.0f} s"
    except UnavailableError as error:
        outcome = f"skipped, as {error}"
    except Exception:
        outcome, failed = f"failed\n{traceback.format_exc()}", True
    print(f"{name}: {outcome}", file=sys.stderr)
    return failed


def main() -> int:
    options = parse_arguments()
    compileall.compile_dir(Path(forkback.__file__).parent, quiet=1)
    # deepagents would otherwise send traces for a user who has them turned on.
    os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
    if options.peers:
        peers.measured_by_root.update(json.loads(options.peers.read_text()))
    # /tmp is often in memory, and real workspaces are not.
    scratch = tempfile.mkdtemp(prefix="forkback-bench-", dir=os.environ.get("TMPDIR", "/var/tmp"))
    bench = Bench(Path(scratch), options.quick)
    rows, failed = [], False
    try:
        for name in options.names or BENCHMARKS:
            failed |= run(name, bench, 1 if options.first_rows else None, rows)
        if os.geteuid() == 0 and not options.root_only:
            print("Again, as a plain user:", file=sys.stderr)
            rows = plain_user.repeat(rows, options.names or HEADLINES, options.quick)
    except KeyboardInterrupt:
        failed = True
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    print(f"\n{report.machine()}\n\n{report.table(rows)}\nRaw samples: {options.samples}")
    report.save_samples(rows, options.samples)
    if options.write_docs and not failed:
        report.rewrite_docs(rows, ROOT / "docs/reference/benchmarks.md")
    return int(failed or any(row.is_missed for row in rows))


if __name__ == "__main__":
    sys.exit(main())

"""`git-remote-forkback`, which Git runs for `git fetch forkback::REV`. See gitremote-helpers(7)."""

import os
import subprocess
import sys

from forkback.cli.opening import find_workspace, open_workspace
from forkback.cli.terminal import INTERRUPTED, fail, notify
from forkback.errors import ForkbackError, UsageError
from forkback.repo.git.commits import Commits
from forkback.repo.repo import core_of
from forkback.repo.report import explained
from forkback.repo.start import has_started


def main() -> None:
    if len(sys.argv) != 3:
        fail("Git runs this program itself. Use `git fetch forkback::REV`.", 2)
    try:
        sys.exit(_converse(revision=sys.argv[2]))
    except ForkbackError as error:
        fail(error)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _converse(revision: str) -> int:
    # Nothing may be read ahead, as what follows `connect` is for `git upload-pack`.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as requests:
        while request := requests.readline().strip():
            if request == b"capabilities":
                print("connect\n", flush=True)
            elif request == b"connect git-upload-pack":
                return _upload(revision)
            else:
                raise UsageError("A branch can only be fetched. `forkback sync` takes commits in.")
    return 0


@explained()
def _upload(revision: str) -> int:
    here = find_workspace()
    with open_workspace(_recorded_around(here)) as repo:
        core = core_of(repo)
        notify(core.save_background(revision))
        top = os.fsencode(here[len(repo.workspace) :].lstrip("/"))
        with core.store.pinned():
            commits = Commits(core, core.snapshot(core.resolve(revision)).workspace, revision)
            with commits.opened(top) as copy:
                commits.fetch_submodules(top, copy)
                notify(commits.notices)
                print(flush=True)
                command = [b"git", b"upload-pack", copy.directory]
                return subprocess.run(command, env=copy.environment).returncode


def _recorded_around(here: str) -> str:
    """In a submodule, the branches are those of the workspace that holds it."""
    directory = here
    while not has_started(directory):
        if directory == "/":
            raise UsageError(f"{here} has no Forkback branches. Run Git in a workspace that has.")
        directory = os.path.dirname(directory)
    return directory

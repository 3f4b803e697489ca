"""Runs Python code on the current directory's Repo, and prints what it cost, daemon included.

A program of its own, because a forked process inherits the peak memory of its parent.
"""

import json
import os
import resource
import sys
from contextlib import suppress

from forkback import Repo
from forkback.sandbox.daemon.client import shut_down
from forkback.store.location import store_path
from tests.support.files import sh
from tests.trials.family import adopting_orphans

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    with adopting_orphans():
        if not (worker := os.fork()):
            with Repo.open() as repo:
                exec(sys.argv[2], {"repo": repo, "sh": sh})
            sys.exit()
        failed = os.waitpid(worker, 0)[1]
        shut_down(store_path(os.getcwd()))
        with suppress(ChildProcessError):
            while os.wait():
                pass
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(json.dumps([used.ru_utime + used.ru_stime, used.ru_maxrss / 1024]))
    sys.exit(bool(failed))

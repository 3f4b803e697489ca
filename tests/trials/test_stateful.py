"""Random edits, forks, reverts, merges and gc on real sandboxes, against two oracles.

`Branches` compares each step with a plain copy of a directory. `Captures` adds live processes and
the writes that are hard to notice, and compares forks with a full read of the branch itself.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import cycle
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from forkback import ConflictError, Repo
from forkback.repo.repo import core_of
from forkback.sandbox.daemon.client import shut_down
from forkback.snapshot.files import remove
from tests.support import writer
from tests.support.files import sh, write
from tests.support.metadata import SET_XATTR
from tests.trials import plain_copies
from tests.trials.form import SEED
from tests.trials.plain_copies import LOOK, Copy, View, look, outside, run

LONG = os.environ.get("FORKBACK_LONG_TRIALS") == "1"
WORKSPACE = {"a/a": "first\n", "a/b/a": "first\n", "a/é x": "", "b": "first\n"}
PATHS = ["a", "b", "é x", "a/a", "a/b", "a/é x", "b/a", "b/b", "a/b/a", "a/b/b", "a/n1", "b/n2"]
EDITS = [
    "{parent} echo {text} > {path}",
    "{parent} echo {text} >> {path}",
    # With the size and mtime that the last such write left, which fools a check of those alone.
    "{parent} echo {text} > {path} && touch -d @1000000000 {path}",
    "{parent} yes {text} | head -c 1200000 > {path}",
    "truncate -c -s 3 {path}",
    "touch -h -d @1100000000.5 {path}",
    "rm -rf {path}",
    "mkdir -p {path}",
    "rm -rf {path} && mkdir -p {path} && echo {text} > {path}/a",
    "{parent} rm -rf {path} && echo {text} > {path}",
    "{parent} rm -rf {path} && ln -s {other} {path}",
    "{parent} mv -T {other} {path}",
    "{parent} cp -a {other} copy && rm -rf {path} && mv -T copy {path}",
    "chmod 700 {path}",
    "chmod -R a-w {path}",
]
# Enough entries for a step to become a layer, and for a directory to be split into buckets.
MANY = "mkdir -p {path} && for n in $(seq {count}); do echo {text} > {path}/n$n; done"
# Read-only entries last from one step to the next only, as root ignores modes outside a sandbox.
UNLOCK = "umask 022; find . ! -type l ! -perm -u+w -exec chmod u+w {} +"


WRITER = "python3 -IS writer.py"
SOCKET = "${{TMPDIR:-/tmp}}/writer.socket"
WRITES = [
    "{parent} ln -f {other} {path}",
    "ln {path} link && echo {text} >> link; rm -f link",
    "mkdir new && ln {path} new/link && echo {text} >> new/link; rm -rf new",
    f"{SET_XATTR} {{path}} user.note {{text}}",
    "{parent} rm -rf {path} && python3 -ISc 'import socket, sys; "
    "socket.socket(socket.AF_UNIX).bind(sys.argv[1])' {path}",
    "{parent} yes {text} | head -c 200000 > {path}",
    *(f"{WRITER} {way} {{path}} {{text}}" for way in writer.WAYS),
]
SERVED_WRITES = [f"{WRITER} ask {SOCKET} {way} {{path}} {{text}}" for way in writer.WAYS]
FILES = ["b", "a/a", "a/b/a", "a/é x"]
MEND = "test -f {path} || (rm -rf {path}; {parent} echo mended > {path})"
FULL_READ = """python3 -ISc '
import hashlib, os, stat
for top, folders, names in sorted(os.walk(".")):
    for path in sorted(os.path.join(top, name) for name in folders + names):
        status = os.lstat(path)
        facts = [ascii(path), oct(status.st_mode), status.st_mtime_ns]
        if stat.S_ISREG(status.st_mode):
            facts += [status.st_nlink, hashlib.sha256(open(path, "rb").read()).hexdigest()]
        if stat.S_ISLNK(status.st_mode):
            facts.append(ascii(os.readlink(path)))
        else:
            facts += [(name, os.getxattr(path, name)) for name in sorted(os.listxattr(path))]
        print(*facts)'"""


def fill(template, path, other="b", text="one", count=30):
    parent = f"mkdir -p {shlex.quote(os.path.dirname(path) or '.')} &&"
    path, other = shlex.quote(path), shlex.quote(other)
    return template.format(parent=parent, path=path, other=other, text=text, count=count)


def lines(templates, paths=PATHS):
    choices = (templates, paths, paths, ["one", "two", "six", "ten"], [30, 70])
    return st.builds(fill, *map(st.sampled_from, choices))


edits = st.lists(lines([*EDITS, MANY]), min_size=1, max_size=3)
rival_edits = st.lists(lines([*EDITS, MANY]), min_size=2, max_size=4, unique=True)
hard_edits = st.lists(
    lines(WRITES, FILES) | lines(SERVED_WRITES, FILES) | lines([*EDITS, MANY]),
    min_size=2,
    max_size=6,
)
picks = st.sampled_from(range(24))


def pick(among, number):
    """Counted from the newest."""
    return list(among)[-1 - number % len(among)]


class Branches(RuleBasedStateMachine):
    """A branch is looked at only when it next runs a command, so that moves can pile up unseen."""

    def __init__(self, folder: Path, driver: str, tally: Counter):
        super().__init__()
        self.folder, self.driver, self.tally = Path(tempfile.mkdtemp(dir=folder)), driver, tally
        self.workspace = self.folder / "workspace"
        write(self.workspace, WORKSPACE)
        self.repo = Repo.open(self.workspace, driver=driver)
        self.first = Copy(self.copied(self.workspace), (), self.repo.branch("main").head)
        self.copies, self.heads = [self.first], {"main": self.first}
        tally["runs"] += 1

    @initialize(edits=rival_edits, to=picks)
    def do_one_of_each(self, edits, to):
        """Hypothesis leaves some rules out of each run, and the quick form has only a few runs."""
        self.fork_edit_and_merge(0, edits)
        self.revert(0, to)
        self.gc(restart=False)

    @rule(branch=picks, edits=edits)
    def edit(self, branch, edits):
        self.step(pick(self.heads, branch), edits)

    @rule(branch=picks, edits=rival_edits)
    def fork_edit_and_merge(self, branch, edits):
        """Branches that have drifted far apart nearly always conflict. These two often do not."""
        name = pick(self.heads, branch)
        fork = self.fork_from(self.heads[name])
        self.step(name, edits[::2])
        self.step(fork, edits[1::2])
        self.merge_into(name, self.heads[fork])

    @precondition(lambda self: self.driver == "linux" and len(self.copies) < 12)
    @rule(branch=picks, edits=st.lists(lines(EDITS), min_size=13, max_size=13))
    def pile_up_layers(self, branch, edits):
        """So many that the driver flattens them."""
        for number, line in enumerate(edits):
            many = fill(MANY, "pile", text=number)
            self.step(pick(self.heads, branch), [line, many])

    @rule(origin=picks)
    def fork(self, origin):
        self.fork_from(pick(self.copies, origin))

    @rule(branch=picks, to=picks)
    def revert(self, branch, to):
        name, copy = pick(self.heads, branch), pick(self.copies, to)
        self.repo.branch(name).revert(copy.commit)
        self.heads[name] = copy
        self.tally["reverts"] += 1

    @rule(branch=picks, source=picks)
    def merge(self, branch, source):
        name = pick(self.heads, branch)
        unmerged = [copy for copy in self.copies if copy not in self.heads[name].ancestors]
        self.merge_into(name, pick(unmerged or self.copies, source))

    @precondition(lambda self: len(self.heads) > 2)
    @rule(branch=picks)
    def discard(self, branch):
        name = pick(self.heads, branch)
        self.repo.discard(name)
        del self.heads[name]
        self.tally["discards"] += 1

    @rule(restart=st.sampled_from([False, False, True]))
    def gc(self, restart):
        self.repo.gc(keep_days=0)
        kept = set().union(*(head.ancestors for head in self.heads.values()))
        self.copies = [copy for copy in self.copies if copy in kept]
        self.tally["gcs"] += 1
        if restart:
            self.close()
            self.repo = Repo.open(self.workspace, driver=self.driver)

    def teardown(self):
        try:
            if sys.exception() is None:
                for name in self.heads:
                    self.check(name, sh(self.repo.branch(name), LOOK))
                assert not self.repo.fsck().problems
                assert look(self.workspace) == look(self.first.directory)
        finally:
            self.close()
            remove(core_of(self.repo).store.path)
            remove(str(self.folder))

    def fork_from(self, copy):
        self.tally["forks"] += 1
        name = f"fork-{self.tally['forks']}"
        self.repo.fork(copy.commit, name)
        self.heads[name] = copy
        return name

    def merge_into(self, name, theirs):
        ours = self.heads[name]
        base = max(ours.ancestors & theirs.ancestors, key=self.copies.index)
        merged = self.unused_path()
        contested, clash = plain_copies.merge(*(c.directory for c in (base, ours, theirs)), merged)
        try:
            self.repo.merge(theirs.commit, name)
        except ConflictError as error:
            assert contested, error
            self.tally["conflicts"] += 1
            return
        assert not clash
        if contested:  # The oracle cannot say all that it should hold, so it goes no further.
            seen = View.parse(sh(self.repo.branch(name), LOOK)).entries
            assert outside(seen, contested) == outside(look(merged), contested)
            self.repo.branch(name).revert(ours.commit)
            self.tally["merges checked in part"] += 1
        elif base is not theirs:
            self.record(name, merged, (ours, theirs))
            self.tally["merges"] += 1

    def step(self, name, edits):
        """An edit may fail, as when a file is in its way, but must do so in both places."""
        attempts = "; ".join(f"({line}) 2>/dev/null && echo done || echo failed" for line in edits)
        script = f"{UNLOCK}; {attempts}; echo =; {LOOK}"
        before, statuses, after = sh(self.repo.branch(name), f"{LOOK}; echo =; {script}").split(
            "=\n"
        )
        self.check(name, before)
        directory = self.copied(self.heads[name].directory)
        expected_statuses, expected = run(directory, script).split("=\n")
        seen = View.parse(after)
        assert (statuses, seen.entries) == (expected_statuses, View.parse(expected).entries)
        self.record(name, directory, (self.heads[name],)).mtimes = seen.mtimes
        self.tally["steps"] += 1

    def check(self, name, output):
        seen, copy = View.parse(output), self.heads[name]
        assert seen.entries == look(copy.directory)
        copy.mtimes = copy.mtimes or seen.mtimes
        assert seen.mtimes == copy.mtimes

    def record(self, name, directory, parents):
        self.heads[name] = Copy(directory, parents, self.repo.resolve(name))
        self.copies.append(self.heads[name])
        return self.heads[name]

    def copied(self, directory):
        subprocess.run(["cp", "-a", directory, copy := self.unused_path()], check=True)
        return copy

    def unused_path(self):
        return self.folder / f"copy-{len(os.listdir(self.folder))}"

    def close(self):
        self.repo.close()
        shut_down(core_of(self.repo).store.path)


class Captures(RuleBasedStateMachine):
    """A branch is read only after its step is recorded, as opening a file tells inotify of it."""

    def __init__(self, folder: Path, driver: str, tally: Counter):
        super().__init__()
        self.folder, self.tally = Path(tempfile.mkdtemp(dir=folder)), tally
        write(self.folder, WORKSPACE)
        shutil.copy(writer.__file__, self.folder)
        self.repo = Repo.open(self.folder, driver=driver)
        self.branch = self.repo.branch("main")
        self.readings = []
        tally["runs"] += 1

    @initialize(edits=hard_edits)
    def do_one_of_each(self, edits):
        self.start_server()
        self.edit([fill(line, path) for line, path in zip(SERVED_WRITES, cycle(FILES))])
        self.edit(edits)
        self.stop_and_gc()
        self.go_back(1, by_fork=True)

    @rule(edits=hard_edits)
    def edit(self, edits):
        """Every path is made a file again, since most kinds of write need one."""
        lines = [UNLOCK, *(fill(MEND, path) for path in FILES), *edits]
        output = sh(self.branch, "; ".join(f"({line}) 2>/dev/null; echo $?" for line in lines))
        self.tally["edits that worked"] += output.split()[-len(edits) :].count("0")
        self.record(self.branch.head)

    @rule()
    def start_server(self):
        """With so many files changed under a live process, the Linux driver relies on inotify."""
        serve = fill(f"{WRITER} ask {SOCKET} 2>/dev/null || {WRITER} serve {SOCKET}", "")
        sh(self.branch, f"{UNLOCK}; {fill(MANY, 'pile', count=70)}; {serve}")
        self.tally["servers"] += 1

    @rule()
    def end_server(self):
        self.branch.exec(fill(f"{WRITER} ask {SOCKET} end", ""))

    @rule(to=picks, by_fork=st.booleans())
    def go_back(self, to, by_fork):
        commit, reading = pick(self.readings, to)
        if by_fork:
            self.repo.stop(self.branch)
            self.tally["forks"] += 1
            self.branch = self.repo.fork(commit, f"fork-{self.tally['forks']}")
        else:
            self.branch.revert(commit)
            self.tally["reverts"] += 1
        assert sh(self.branch, FULL_READ) == reading

    @rule()
    def stop_and_gc(self):
        reading = sh(self.branch, FULL_READ)
        self.repo.stop()
        self.repo.gc()
        assert sh(self.branch, FULL_READ) == reading
        self.tally["stops"] += 1

    def record(self, commit):
        self.readings.append((commit, reading := sh(self.branch, FULL_READ)))
        assert sh(self.repo.fork(commit, "check"), FULL_READ) == reading
        self.repo.discard("check")
        self.tally["steps"] += 1

    def teardown(self):
        store = core_of(self.repo).store.path
        self.repo.close()
        shut_down(store)
        remove(store)
        remove(str(self.folder))


@pytest.mark.timeout(3600 if LONG else 120)
@pytest.mark.parametrize("driver", ["linux", "portable"])
def test_branches_hold_what_plain_copies_do(driver, tmp_path):
    run_at_random(Branches, driver, tmp_path, runs=40 if LONG else 2, steps=40 if LONG else 12)


@pytest.mark.timeout(3600 if LONG else 120)
@pytest.mark.parametrize("driver", ["linux", "portable"])
def test_forks_hold_what_a_full_read_finds(driver, tmp_path):
    run_at_random(Captures, driver, tmp_path, runs=5 if LONG else 2, steps=40 if LONG else 4)


def run_at_random(machine, driver, folder, runs, steps):
    tally = Counter()

    run_state_machine_as_test(
        seed(1 + SEED)(lambda: machine(folder, driver, tally)),
        settings=settings(
            max_examples=runs,
            stateful_step_count=steps,
            phases=[Phase.generate],  # Shrinking would take hundreds of runs.
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )

    print(f"{driver}: {dict(tally)}")


def test_every_kind_of_edit_outlasts_flattening(tmp_path):
    """One fixed run, as the few random ones of the quick form seldom stack layers this deep."""
    branches = Branches(tmp_path, "linux", Counter())
    paths = cycle(["a/a", "a/b/a", "a/b/b", "a/b"])
    try:
        branches.pile_up_layers(0, ["rm 'a/é x'", *(fill(edit, next(paths)) for edit in EDITS)])
        branches.edit(0, ["rm -r b pile/n1"])  # Too small for a layer, so a fork must write one.
        for number in (0, 5, 10):
            branches.fork(number)
    finally:
        branches.teardown()

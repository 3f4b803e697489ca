"""What a benchmark works with: scratch space, workspaces, stores and peers."""

import itertools
import os
import random
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from unittest import mock

from benchmarks import peers
from benchmarks.measure import PAUSE, Series, Stopwatch, Trial, expect, sample
from forkback import Branch, Repo
from forkback.repo.repo import core_of
from forkback.sandbox.daemon.client import shut_down

_WORDS = [*dir(os), *dir(str), "def", "return", "if", "=", "(", ")", "\n", "\n    "]
_numbers = itertools.count()


class Bench:
    def __init__(self, scratch: Path, quick: bool) -> None:
        self.scratch = scratch
        self.quick = quick

    def count(self, full: int) -> int:
        """How many samples or steps to take: a fifth of them in a quick run."""
        return max(1, full // 5) if self.quick else full

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def workspace(self, files: int) -> Path:
        """Distinct text files of about 2 KB, 100 to a folder. Benchmarks share it, unchanged."""
        root = self.scratch / f"{files}-files"
        if not root.exists():
            chance = random.Random(0)
            lines = [" ".join(chance.choices(_WORDS, k=8)) for _ in range(50_000)]
            for n in range(files):
                folder = root / f"package{n // 1000}" / f"module{n // 100 % 10}"
                if n % 100 == 0:
                    folder.mkdir(parents=True)
                (folder / f"file{n % 100}.py").write_text("\n".join(chance.choices(lines, k=30)))
            os.sync()
        return root

    @contextmanager
    def home(self, **environment: str) -> Iterator[Path]:
        """An empty FORKBACK_HOME, which goes away afterwards with all of its sandboxes."""
        home = self.folder()
        try:
            with mock.patch.dict(os.environ, FORKBACK_HOME=str(home), **environment):
                yield home
        finally:
            for store in home.glob("stores/*"):
                shut_down(str(store))
        shutil.rmtree(home, ignore_errors=True)
        # Writing back what one benchmark left must not slow the next.
        os.sync()

    @contextmanager
    def repo(self, workspace: Path, **environment: str) -> Iterator[Repo]:
        with self.home(**environment), Repo.open(workspace) as repo:
            yield repo

    def series(self, repo: Repo, trial: Trial, count: int, pause: float = PAUSE) -> Series:
        """Samples of `trial`, then cold ones, with no daemon or container ready."""
        warm = sample(trial, self.count(count), pause)
        cold = Stopwatch(core_of(repo).driver.shut_down)
        for _ in range(self.count(min(count, 3))):
            trial(cold)
        return Series(warm, cold.samples)

    def stat_of_each(self, workspace: Path) -> Series:
        paths = [str(path) for path in workspace.rglob("*") if not path.is_dir()]

        def stat_all(stopwatch: Stopwatch) -> None:
            with stopwatch:
                for path in paths:
                    os.lstat(path)

        return Series(sample(stat_all, self.count(15)), name="`stat` of each")

    @cached_property
    def docker(self) -> dict[str, Series]:
        """`commit` + `run` + `exec`, through the "cli" and through the "api"."""
        samples = peers.containers("docker", self.folder(), self.workspace(100), self.count(10))
        return {way: Series(samples[way], name=f"Docker {way.upper()}") for way in samples}

    @cached_property
    def codex(self) -> Series:
        """`codex exec` for one turn with a loopback model."""
        samples = peers.codex(self.workspace(100), self.folder(), self.count(10))
        return Series(samples, name="`codex exec`")

    @cached_property
    def podman(self) -> Series:
        """`commit` + `run` + `exec`, which forks files only."""
        workspace = self.workspace(100)
        samples = peers.containers("podman-fork", self.folder(), workspace, self.count(10))
        return Series(samples, name="Podman")


def unique(prefix: str = "fork") -> str:
    return f"{prefix}-{next(_numbers)}"


def run(branch: Branch, command: str) -> str:
    """The output of a command that must succeed."""
    done = branch.exec(command)
    expect((done.exit_code, done.output), (0, done.output))
    return done.output


def write_step(branch: Branch) -> str:
    """Write something new to step.txt, and say what."""
    text = unique("step")
    run(branch, f"printf {text} > step.txt")
    return text


def write_many_files(branch: Branch) -> None:
    """One step that writes 30,000 files, as a large install does."""
    files = "for n in $(seq 100); do echo $d $n > many/$d/$n; done"
    run(branch, f"for d in $(seq 300); do mkdir -p many/$d; {files}; done")
    os.sync()


def disk_use(folder: str | Path) -> int:
    """Bytes in allocated blocks, counting a hard-linked file once."""
    blocks = {}
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            status = os.lstat(os.path.join(parent, name))
            blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())

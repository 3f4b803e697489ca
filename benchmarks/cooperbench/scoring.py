"""CooperBench's rule: drop changes to tests, merge the patches, and pass both features' tests."""

import base64
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from benchmarks.cooperbench.dataset import Feature, Task
from benchmarks.cooperbench.project import PYTHON, throwaway
from forkback import Branch, ForkbackError

Merge = Literal["none", "clean", "union", "failed"]
_TEST_FILE = re.compile(rb"/test_|/tests?/|_test\.py|tests\.py")
_PIECE = 48_000
_GIT = {
    "GIT_CONFIG_GLOBAL": "/dev/null",
    **{
        f"GIT_{who}_{what}": "scorer"
        for who in ("AUTHOR", "COMMITTER")
        for what in ("NAME", "EMAIL")
    },
}
_COMMIT_BOTH = """set -e
git tag base
for side in 0 1; do
  git checkout -b side$side base
  git apply .git/$side.patch || git apply --3way .git/$side.patch || true
  git add -A
  git commit --allow-empty -m $side
done"""


class Score(NamedTuple):
    merge: Merge
    suites: list[bool]
    """Whether each feature's tests passed."""
    output: str = ""
    """The end of what a failing suite printed."""


def score(base: Branch, task: Task, pair: Sequence[Feature], patches: Sequence[bytes]) -> Score:
    merge, patch = merged(base, [*map(without_tests, patches)])
    if merge == "failed":
        return Score(merge, [False, False])
    failures = [_failure(base, task, patch, feature) for feature in pair]
    return Score(merge, [each is None for each in failures], "\n".join(filter(None, failures)))


def without_tests(patch: bytes) -> bytes:
    files = re.split(rb"^(?=diff --git )", patch, flags=re.MULTILINE)
    return b"".join(each for each in files if not _TEST_FILE.search(each.partition(b"\n")[0]))


def merged(base: Branch, patches: Sequence[bytes]) -> tuple[Merge, bytes]:
    """Git's merge, and where that conflicts, its union merge, which keeps the lines of both."""
    if len(patches) == 1:
        return "none", patches[0]
    with throwaway(base) as fork:
        for side, patch in enumerate(patches):
            _put(fork, f".git/{side}.patch", patch)
        if (done := fork.exec(_COMMIT_BOTH, env=_GIT)).exit_code:
            raise ForkbackError(f"Git cannot commit the patches: {done.output[-2000:]}")
        retry = "git merge --abort; echo '* merge=union' > .git/info/attributes; "
        for merge, before in (("clean", ""), ("union", retry)):
            if not fork.exec(f"{before}git merge --no-edit side0", env=_GIT).exit_code:
                return merge, base.repo.diff(base, fork).patch
    return "failed", b""


def _failure(base: Branch, task: Task, patch: bytes, feature: Feature) -> str | None:
    with throwaway(base) as fork:
        commands = []
        for number, each in enumerate(filter(None, [patch, feature.tests.encode()])):
            _put(fork, file := f".git/{number}.patch", each)
            commands.append(f"{{ git apply --ignore-whitespace {file} || git apply -3 {file}; }}")
        commands.append(f"{PYTHON} -m pytest {task.pytest_arguments}")
        done = fork.exec(" && ".join(commands), timeout=600)
    passed = done.exit_code == 0 and re.search(r"[1-9]\d* passed", done.output)
    return None if passed else f"feature{feature.number}: {done.output[-1500:]}"


def _put(branch: Branch, path: str, data: bytes) -> None:
    """In pieces, as a command line has a limit."""
    for start in range(0, len(data) + 1, _PIECE):
        piece = base64.b64encode(data[start : start + _PIECE]).decode()
        if (done := branch.exec(f"echo {piece} | base64 -d >> {path}")).exit_code:
            raise ForkbackError(f"Cannot write {path}: {done.output}")

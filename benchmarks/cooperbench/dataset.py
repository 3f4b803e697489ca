"""Reading a folder in CooperBench's format."""

import re
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from forkback.errors import UsageError

# The tasks of the other repositories need system packages, other languages or a network.
REPOSITORIES = ("pallets_click_task", "pallets_jinja_task")


@dataclass(frozen=True)
class Feature:
    number: int
    description: str
    reference: str
    tests: str


@dataclass(frozen=True)
class Task:
    name: str
    url: str
    commit: str
    pytest_arguments: str
    combined: str
    """The reference patch for all the features at once."""
    features: tuple[Feature, ...]

    def pairs(self) -> list[tuple[Feature, Feature]]:
        return list(combinations(self.features, 2))


def read_tasks(root: Path) -> list[Task]:
    """`root` is the data set, or a checkout that has it in `dataset/`."""
    for folder in (root, root / "dataset"):
        if found := [task for name in REPOSITORIES for task in _numbered(folder / name, "task")]:
            return [_task(each) for _, each in found]
    raise UsageError(
        f"{root} has no tasks in {' or '.join(REPOSITORIES)}. Name a clone of "
        "https://github.com/cooperbench/CooperBench."
    )


def _task(folder: Path) -> Task:
    return Task(
        f"{folder.parent.name}/{folder.name}",
        _found(folder / "Dockerfile", r"git clone ([^-\s]\S*)", "git clone"),
        _found(folder / "Dockerfile", r"git checkout ([0-9a-f]{40})", "git checkout of a commit"),
        _found(folder / "runner.sh", r"^[^#\n]*python -m pytest ([^\r\n]+)", "pytest command"),
        _read(folder / "combined.patch"),
        tuple(
            Feature(
                number, *(_read(each / f) for f in ("feature.md", "feature.patch", "tests.patch"))
            )
            for number, each in _numbered(folder, "feature")
        ),
    )


def _numbered(parent: Path, prefix: str) -> list[tuple[int, Path]]:
    numbers = {each: each.name.removeprefix(prefix) for each in parent.glob(f"{prefix}*/")}
    return sorted((int(number), each) for each, number in numbers.items() if number.isdecimal())


def _found(file: Path, pattern: str, what: str) -> str:
    if not (match := re.search(pattern, _read(file), re.MULTILINE)):
        raise UsageError(f"{file} has no {what}, so it is not in CooperBench's format.")
    return match[1]


def _read(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read {file}: {error}. Get the data set again.") from None
    return text if text.endswith("\n") else text + "\n"  # Git refuses a patch without it.

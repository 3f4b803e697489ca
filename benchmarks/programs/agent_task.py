"""The task that both harnesses run: call a trivial tool STEPS times, then say "done".

Arguments: STEPS WORKSPACE STORE [URL]. Without the URL of a model server, the model is instant.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Self

from benchmarks.measure import expect
from benchmarks.programs.counter import memory

PROMPT = "Count up with add_one."


@dataclass
class Task:
    steps: int
    workspace: Path
    store: Path
    url: str = ""
    _moments: list[float] = field(default_factory=list)

    @classmethod
    def from_arguments(cls) -> Self:
        steps, workspace, store, *url = sys.argv[1:]
        return cls(int(steps), Path(workspace), Path(store), *url)

    def tools(self) -> list[Callable]:
        def add_one(number: int) -> int:
            """Add one to a number."""
            self._moments.append(time.perf_counter())
            return number + 1

        return [add_one] if self.steps else []

    @contextmanager
    def timed(self) -> Iterator[None]:
        self._moments.append(time.perf_counter())
        yield
        self._moments.append(time.perf_counter())

    def report(self, answer: str, other_memory: int = 0) -> None:
        """Print the time up to the first tool call, and from each to the next or to the end."""
        first, *steps = (end - start for start, end in pairwise(self._moments))
        expect((answer, len(steps)), ("done", self.steps))
        peak = memory("VmHWM") + other_memory
        print(json.dumps({"first": first, "steps": steps, "peak_memory": peak}))

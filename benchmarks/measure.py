"""Taking samples, and setting them against a baseline and a target."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

PAUSE = 0.05
"""Seconds of rest before a sample, in which the pool of ready namespaces refills."""

Statistic = Callable[[Sequence[float]], float]


def p95(samples: Sequence[float]) -> float:
    """The 95th percentile by nearest rank, so always a figure that was measured."""
    return sorted(samples)[math.ceil(0.95 * len(samples)) - 1]


class Stopwatch:
    """Each `with` block is one sample in seconds. `before` runs ahead of it, off the clock."""

    def __init__(self, before: Callable[[], object] = lambda: None) -> None:
        self.samples: list[float] = []
        self._before = before

    def __enter__(self) -> None:
        self._before()
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.samples.append(time.perf_counter() - self._start)


Trial = Callable[[Stopwatch], object]
"""Prepares, does the work under the stopwatch, and checks the result."""


def sample(trial: Trial, count: int, pause: float = PAUSE) -> list[float]:
    """Samples after one try to warm up, which Forkback and its peers are allowed alike."""
    trial(Stopwatch())
    stopwatch = Stopwatch(lambda: pause and time.sleep(pause))
    for _ in range(count):
        trial(stopwatch)
    return stopwatch.samples


def expect(actual: object, wanted: object) -> None:
    """A fast wrong answer is no result."""
    if actual != wanted:
        raise RuntimeError(f"expected {wanted!r}, got {actual!r}")


@dataclass(frozen=True)
class Series:
    samples: list[float]
    cold: list[float] = field(default_factory=list)
    name: str = "Forkback"


@dataclass(frozen=True)
class Better:
    """The baseline must be at least `times` Forkback's figure."""

    times: float | None = None

    def ratio(self, ours: float, baseline: float) -> float:
        return baseline / ours

    def met(self, ratio: float) -> bool:
        return ratio >= self.times

    def describe(self, ratio: float) -> str:
        return f"{ratio:.1f}x less"


@dataclass(frozen=True)
class Within:
    """Forkback's figure may be at most `times` the baseline."""

    times: float | None = None

    def ratio(self, ours: float, baseline: float) -> float:
        return ours / baseline

    def met(self, ratio: float) -> bool:
        return ratio <= self.times

    def describe(self, ratio: float) -> str:
        return f"{ratio:.2f}x as much"


@dataclass(frozen=True)
class Row:
    """One line of the results. A target without `times` only says which way to read the ratio."""

    work: str
    ours: Series
    baseline: Series | None = None
    target: Better | Within = Better()
    unit: str = "s"
    """Or "B" for bytes, "calls" or "tokens"."""
    judged_by: Statistic = median
    as_plain_user: "Row | None" = None

    @property
    def ratio(self) -> float | None:
        if self.baseline is None:
            return None
        figures = self.judged_by(self.ours.samples), self.judged_by(self.baseline.samples)
        return self.target.ratio(*figures)

    @property
    def met(self) -> bool | None:
        return None if self.target.times is None else self.target.met(self.ratio)

    @property
    def is_missed(self) -> bool:
        """Whether root or the plain user fell short of the target."""
        return self.met is False or bool(self.as_plain_user and self.as_plain_user.met is False)

"""The results as a table, as raw samples, and in the documentation."""

import json
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import asdict
from datetime import date
from pathlib import Path
from statistics import median

from benchmarks.measure import Row, p95

HEADINGS = ("Work", "Median", "p95", "Cold", "Against", "Median", "p95", "Ratio", "Target", "Met")
_SCALES = {"s": ((1, "s"), (1e-3, "ms")), "B": ((1e9, "GB"), (1e6, "MB"), (1e3, "KB"))}
_SCALES |= {counted: ((1, counted),) for counted in ("calls", "tokens")}
_RESULTS = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)


def machine() -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = platform.release().split("-")[0]
    user = "root" if os.geteuid() == 0 else "a plain user"
    return (
        f"{os.cpu_count()} {platform.machine()} cores, {memory:.0f} GiB, Linux {kernel}, "
        f"Python {platform.python_version()}, as {user}"
    )


def table(rows: Sequence[Row]) -> str:
    """Markdown, padded so that it also reads well in a terminal."""
    lines = [HEADINGS, *map(_cells, rows)]
    if any(row.as_plain_user for row in rows):
        column = ("As a plain user", *(_summary(row.as_plain_user) for row in rows))
        lines = [(*line, cell) for line, cell in zip(lines, column, strict=True)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def save_samples(rows: Sequence[Row], path: Path) -> None:
    records = [_record(row) for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine(), "rows": records}) + "\n")


def rewrite_docs(rows: Sequence[Row], page: Path) -> None:
    results = f"Measured on {date.today()}: {machine()}.\n\n{table(rows)}"
    page.write_text(_RESULTS.sub(lambda _: results, page.read_text()))


def _record(row: Row) -> dict:
    return asdict(row) | {
        "judged_by": row.judged_by.__name__,
        "target": repr(row.target),
        "ratio": row.ratio,
        "met": row.met,
        "as_plain_user": row.as_plain_user and _record(row.as_plain_user),
    }


def _summary(row: Row | None) -> str:
    if row is None:
        return ""
    parts = [_quantity(median(row.ours.samples), row.unit)]
    if row.baseline:
        parts.append(row.target.describe(row.ratio))
    if row.met is False:
        parts.append("NO")
    return ", ".join(parts)


def _cells(row: Row) -> tuple[str, ...]:
    def figure(samples: Sequence[float], statistic=median, least=1) -> str:
        return _quantity(statistic(samples), row.unit) if len(samples) >= least else ""

    ours, baseline = row.ours, row.baseline
    cells = (row.work, figure(ours.samples), figure(ours.samples, p95, 2), figure(ours.cold))
    if baseline is None:
        return cells + ("",) * 6
    basis = "" if row.judged_by is median else f" ({row.judged_by.__name__})"
    return (
        *cells,
        baseline.name,
        figure(baseline.samples),
        figure(baseline.samples, p95, 2),
        row.target.describe(row.ratio) + basis,
        "" if row.target.times is None else f"{row.target.times:g}x",
        {True: "yes", False: "NO", None: ""}[row.met],
    )


def _quantity(value: float, unit: str) -> str:
    scales = _SCALES[unit]
    size, name = next((scale for scale in scales if value >= scale[0]), scales[-1])
    return f"{float(f'{value / size:.3g}'):g} {name}"

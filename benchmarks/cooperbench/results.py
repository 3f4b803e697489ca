"""A line of JSON for each attempt, so that a run which stops need not be paid for again."""

import json
from contextlib import suppress
from pathlib import Path

from benchmarks.cooperbench.settings import SETTINGS

Key = tuple[str, str, str]
_KEY = ("task", "pair", "setting")


class Results:
    def __init__(self, file: Path, players: str, max_steps: int) -> None:
        self.file = file
        self._run = {"players": players, "max_steps": max_steps}
        self._scored: dict[Key, dict] = {}
        self._wanted: set[Key] = set()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        text = file.read_text()
        self._separator = "\n" if text and not text.endswith("\n") else ""
        for line in text.splitlines():
            with suppress(ValueError):  # A line that a crash cut short is attempted again.
                self._keep(json.loads(line))

    def lacks(self, key: Key) -> bool:
        """Whether it is still to be attempted. Asking also puts it in the table."""
        self._wanted.add(key)
        return key not in self._scored

    @property
    def is_complete(self) -> bool:
        return self._wanted <= self._scored.keys()

    def add(self, key: Key, outcome: dict) -> None:
        row = {**self._run, **dict(zip(_KEY, key, strict=True)), **outcome}
        with self.file.open("a") as file:
            file.write(f"{self._separator}{json.dumps(row)}\n")
        self._separator = ""
        self._keep(row)

    def table(self, *, rates: bool) -> str:
        """Of the pairs that were scored in every setting, so that its rows can be compared."""
        pairs = {key[:2] for key in self._wanted}
        whole = [pair for pair in pairs if all((*pair, s) in self._scored for s in SETTINGS)]
        lines = [
            f"{self._run['players']}: {len(whole)} of {len(pairs)} pairs scored",
            "",
            "| Setting | Both suites pass | Merged by union | Model calls | Tokens | Seconds |",
            "| --- " * 6 + "|",
        ]
        for setting in SETTINGS if whole else ():
            rows = [self._scored[*pair, setting] for pair in whole]
            passed, *spent = (
                sum(row[c] for row in rows) for c in ("passed", "calls", "tokens", "seconds")
            )
            rate = f" ({passed / len(rows):.1%})" if rates else ""
            unions = sum(row["merge"] == "union" for row in rows)
            cells = [setting, f"{passed}{rate}", str(unions), *(f"{each:,.0f}" for each in spent)]
            lines.append(f"| {' | '.join(cells)} |")
        if not rates:
            lines += ["", "Scripts applied the reference patches. These counts are no pass rate."]
        return "\n".join(lines)

    def _keep(self, row: dict) -> None:
        if "error" not in row and self._run.items() <= row.items():
            self._scored[tuple(row[name] for name in _KEY)] = row

"""The limits that a user can adjust, each through an environment variable."""

import os
import re
from typing import NamedTuple

from forkback.errors import UsageError

_QUANTITY = re.compile(r"\s*(\d[\d_,]*(?:\.\d+)?)\s*([kmgt]?)i?b?\s*", re.IGNORECASE)


def quantity(text: str, step: int) -> float | None:
    """Reads "30" or "1.5G", where each of K, M, G and T multiplies by `step`."""
    if not (match := _QUANTITY.fullmatch(text)) or (match[2] and step == 1):
        return None
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return float(float(match[1].replace(",", "").replace("_", "")) * step**power)


class Setting(NamedTuple):
    name: str
    default: float
    step: int = 1000

    def read(self) -> float:
        text = os.environ.get(self.name)
        if not text:
            return self.default
        if (value := quantity(text, self.step)) is None:
            example = "30" if self.step == 1 else "500000 or 20G"
            raise UsageError(
                f"{self.name} is {text[:40]!r}. Set it to a number, such as {example}."
            )
        return value


MAX_FILES = Setting("FORKBACK_MAX_FILES", 500_000)
MAX_BYTES = Setting("FORKBACK_MAX_BYTES", 10 << 30, step=1024)
MAX_IMAGE_BYTES = Setting("FORKBACK_MAX_IMAGE_BYTES", 30 << 30, step=1024)
STORE_QUOTA = Setting("FORKBACK_STORE_QUOTA", 100 << 30, step=1024)
CHECKPOINT_BUDGET = Setting("FORKBACK_IMAGE_BUDGET", 8 << 30, step=1024)
PARK_AFTER = Setting("FORKBACK_PARK_AFTER", 1800, step=1)
STANDBY = Setting("FORKBACK_STANDBY", 600, step=1)
CONTEXT_WINDOW = Setting("FORKBACK_CONTEXT_WINDOW", 0)
STRICT = Setting("FORKBACK_STRICT", 0, step=1)

"""The warnings of a run, for a view that shows each step with its notices."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from forkback.notices import Notice


@contextmanager
def warnings_shown_by(show: Callable[[str], None]) -> Iterator[None]:
    def is_news(record: logging.LogRecord) -> bool:
        """A model logs its notices too, for programs that do not watch the steps."""
        return not isinstance(record.msg, Notice)

    log = logging.getLogger("forkback.models")
    log.addFilter(is_news)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: show(str(message))
            yield
    finally:
        log.removeFilter(is_news)

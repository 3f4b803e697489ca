"""What langchain-tests expects of pytest's configuration."""

from inspect import iscoroutinefunction

import pytest


def pytest_configure(config):
    for marker in ("benchmark", "vcr"):
        config.addinivalue_line("markers", f"{marker}: used by other suites of langchain-tests")


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(name, obj):
    if name.startswith("test_") and iscoroutinefunction(obj):
        pytest.mark.asyncio(obj)

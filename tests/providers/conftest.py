"""Every provider's own SDK, which is let reach nothing but the tests' servers."""

import socket

import pytest

from tests.models.conftest import server  # noqa: F401
from tests.support.programs import unavailable


@pytest.fixture(autouse=True)
def offline():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        unavailable("these SDKs run only inside scripts/offline; use `make test-providers`")

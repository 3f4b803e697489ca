import pytest

from tests.models.fake_provider import ALL_MODELS, MODELS, FakeProvider


@pytest.fixture
def server(monkeypatch):
    """A loopback stand-in for every provider. Retries do not wait."""
    monkeypatch.setattr("forkback.models._failures.FIRST_DELAY", 0)
    with FakeProvider() as fake:
        fake.direct_here(monkeypatch)
        yield fake


@pytest.fixture(params=MODELS)
def wire(request) -> str:
    """The name of a wire format."""
    return request.param


@pytest.fixture(params=ALL_MODELS)
def any_wire(request) -> str:
    """The name of a wire format, or of a provider that has its own variant of one."""
    return request.param

import pytest


@pytest.fixture(autouse=True)
def portable(monkeypatch):
    monkeypatch.setenv("FORKBACK_DRIVER", "portable")

import pytest


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """The servers, memory and skills of whoever runs the tests stay out."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

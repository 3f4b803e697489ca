from tests.conftest import forkback_home  # noqa: F401

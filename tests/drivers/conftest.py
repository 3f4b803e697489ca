import pytest

pytest.register_assert_rewrite("tests.drivers.contract", "tests.drivers.writes")

"""The contract, through each vendor's SDK."""

import pytest

from forkback.sandbox.remote import VENDORS
from tests.drivers.contract import Contract, ProcessContract
from tests.drivers.writes import Writes


@pytest.mark.parametrize("vendor", VENDORS)
class TestRemote(Contract):
    pass


class TestProcesses:
    """They run, but are in no snapshot, so the rest of that contract does not hold."""

    test_the_tools = ProcessContract.test_the_process_tools
    test_late_writes = ProcessContract.test_what_a_process_writes_between_steps_is_kept
    test_long_lines = ProcessContract.test_a_long_typed_line_is_not_cut
    test_a_channel = ProcessContract.test_a_job_asks_for_steps_over_a_channel


class TestWrites(Writes):
    pass

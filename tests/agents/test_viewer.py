"""The real agents' steps in the viewer. Its browser's event loop needs a module to itself."""

import re

import pytest
from playwright.sync_api import expect

from tests.agents.user import DELETION
from tests.web.conftest import browser, page, ui  # noqa: F401
from tests.web.support import row


@pytest.mark.timeout(300)
def test_a_call_is_shown_with_its_result_and_diff(agent, model, cli, page, ui):  # noqa: F811
    model.script(agent.shell(DELETION), "Finished")
    cli("wrap", "--", *agent.headless, "Tidy up", timeout=120)
    page.goto(ui.address)
    expect(row(page, "user:")).to_contain_text("Tidy up")
    row(page, "rm -r docs").click()
    expect(page.locator("#panel .text.minus")).to_have_text("The only copy.")
    expect(
        page.locator("#panel").get_by_text(re.compile("^wiped-out", re.MULTILINE))
    ).to_be_visible()

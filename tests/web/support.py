"""Short ways to fill a store, and to use the page."""

from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace
from playwright.sync_api import expect

from forkback import create_deep_agent
from forkback.repo.repo import core_of
from forkback.testing import ScriptedModel
from forkback.trace.messages import Usage


class Priced(ScriptedModel):
    async def respond(self, request, on_text):
        message = await super().respond(request, on_text)
        return replace(message, usage=Usage(2000, 50, cached_tokens=1500, cost=0.0125))


def run(branch, prompt, *turns, **options):
    with ThreadPoolExecutor() as away_from_playwrights_loop:
        agent = create_deep_agent(Priced(turns), **options)
        away_from_playwrights_loop.submit(agent.run, prompt, branch=branch).result()


def record(branch, event, parent=None):
    """A step with no sandbox behind it, which is quick to make by the thousand."""
    parent = parent or branch.head
    return core_of(branch).history.append(branch.name, event, (parent.id,), parent.snapshot)


def row(page, text):
    return page.locator(".row", has_text=text)


def finish_operation(page):
    """The graph may show an operation while the page still ignores a click for the next one."""
    expect(page.locator(".working")).to_have_count(0)


def press(page, name, within="body"):
    finish_operation(page)
    page.locator(within).get_by_role("button", name=name, exact=True).click()

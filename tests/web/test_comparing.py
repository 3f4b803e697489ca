"""Attempts side by side, as running apps."""

import sys
from urllib.parse import urlsplit

from playwright.sync_api import expect

from forkback.web.app import comparing
from tests.support.agents import DONE, use
from tests.web.support import Priced, press, run

SERVER = """
import os
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
server = ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
if os.fork() == 0:
    server.serve_forever()
"""
SEEN_BY_THE_APP = """() => {
  const attempt = (read) => { try { return read() } catch (error) { return error.name } }
  return [document.referrer, attempt(() => parent.location.href), window.opener, location.href]
}"""


def test_three_attempts_run_side_by_side_and_one_is_applied(page, ui, repo, workspace):
    (workspace / "serve.py").write_text(SERVER)
    (workspace / "index.html").write_text("<h1>before</h1>")
    main = repo.branch("main")
    names = ["main/try/1", "main/try/2", "main/try/c++"]
    attempts = [repo.fork(main, name) for name in names]
    for number, attempt in enumerate(attempts):
        attempt.exec(f"sed -i s/before/way-{number}/ index.html; {sys.executable} -IS serve.py")
    helper = {"name": "helper", "description": "Helps.", "system_prompt": "Help."}
    delegate = use("task", description="Look", subagent_type="helper")
    run(attempts[0], "Go", delegate, DONE, subagents=[helper | {"model": Priced([DONE])}])
    repo.stop(attempts[2])

    page.goto(comparing(ui.address, names))
    sides = page.locator(".side")
    expect(sides.locator(".text.plus")).to_contain_text(["way-0", "way-1", "way-2"])
    costs = sides.first.locator(".usage tr td:nth-child(2)")
    expect(costs).to_have_text(["$0.0375", "$0.0125"])
    expect(sides.locator(".screen")).to_have_count(3)
    sides.first.get_by_role("button", name="Show running apps").click()
    for number in range(3):
        heading = sides.nth(number).frame_locator("iframe").locator("h1")
        expect(heading).to_have_text(f"way-{number}")

    seen = [frame.evaluate(SEEN_BY_THE_APP) for frame in page.main_frame.child_frames]
    assert [each[:3] for each in seen] == [["", "SecurityError", None]] * 3
    assert len({urlsplit(url).hostname for url in (ui.address, *(each[3] for each in seen))}) == 4
    tabs = []
    for number in range(2):
        with page.context.expect_page() as opened:
            sides.nth(number).get_by_role("link", name="Open in a tab").click()
        expect(opened.value.locator("h1")).to_have_text(f"way-{number}")
        tabs.append(opened.value)
    tabs[0].evaluate("document.cookie = 'login=1'")
    assert [tab.evaluate("document.cookie") for tab in (*tabs, page)] == ["login=1", "", ""]
    assert tabs[0].evaluate("[document.referrer, window.opener]") == ["", None]

    frame = sides.nth(1).frame_locator("iframe").locator("h1")
    frame.evaluate("heading => heading.textContent = 'in use'")
    attempts[1].note("a later step")
    expect(sides.nth(1)).to_contain_text("a later step")
    sides.nth(1).get_by_role("button", name="Apply…").click()
    press(page, "Apply 1 file")
    expect(page.locator("#reports")).to_contain_text("Applied main/try/2")
    assert (workspace / "index.html").read_text() == "<h1>way-1</h1>"
    expect(frame).to_have_text("in use")

    repo.discard(attempts[2])
    expect(sides.nth(2)).to_contain_text("There is no branch main/try/c++")

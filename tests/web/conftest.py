import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import needs

LOOPBACK = re.compile(r"http://(127\.0\.0\.1|[\w-]+\.localhost):")


@pytest.fixture
def ui(workspace):
    """The real `forkback ui`. Its `address` is the one that it printed."""
    command = [Path(sys.executable).with_name("forkback"), "ui"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=workspace, **pipes) as process:
        try:
            process.address = process.stdout.readline().strip()
            assert process.address, process.stderr.read()
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.stderr.read()


# Not for the session, as Playwright keeps an event loop running in this thread.
@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        no_other_host = (
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.localhost"
        )
        yield playwright.chromium.launch(
            executable_path=needs("chromium"), args=[no_other_host, "--no-proxy-server"]
        )


@pytest.fixture
def page(browser, ui):
    """A blank tab. The test fails if a script does, or if the tab asks for anything outside."""
    faults, asked = [], []
    with browser.new_page(viewport={"width": 1280, "height": 720}) as tab:
        tab.on("pageerror", lambda error: faults.append(error))
        tab.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        tab.on("request", lambda request: asked.append(request.url))
        yield tab
    assert faults == []
    assert [url for url in asked if not LOOPBACK.match(url)] == []

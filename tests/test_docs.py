"""The manual's links lead somewhere, and its tour and Python blocks run as they are written."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import needs

DOCS = Path(__file__).parents[1] / "docs"
# A block that needs a key or a service opens with "```python no-run".
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PAGES = [page for page in sorted(DOCS.rglob("*.md")) if BLOCK.search(page.read_text())]


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link of the page, as the file and the anchor that it names."""
    for link in re.findall(r"\]\(([^):\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page}: {target}#{anchor}"
        for page in [DOCS.parent / "README.md", *DOCS.rglob("*.md")]
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(DOCS)))
def test_the_examples_run(page, workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(workspace)
    script = tmp_path / "example.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    runpy.run_path(str(script), run_name="__main__")


def test_the_tour_prints_what_it_shows(tmp_path):
    def without_ids(text):
        return re.sub(r"\b[0-9a-f]{10}\b|\S*/shop\b", "*", text)

    page = (DOCS / "first-ten-minutes.md").read_text()
    session = "".join(re.findall(r"^```console\n(.*?)^```$", page, re.DOTALL | re.MULTILINE))
    typed = re.compile(r"^[$>] (.*\n)", re.MULTILINE)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", "".join(typed.findall(session))],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "FORKBACK_CRIU": needs("criu")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert without_ids(done.stdout) == without_ids(typed.sub("", session))
    assert done.returncode == 0

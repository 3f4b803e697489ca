"""Applying, merging and undoing from the page: each is listed first, and is done once."""

import sqlite3
import sys
from contextlib import closing

from playwright.sync_api import expect

from tests.web.support import finish_operation, press, row


def listed(page):
    return page.locator("#review .file code")


def test_apply_writes_the_chosen_files_and_only_as_they_were_listed(page, ui, main, workspace):
    main.exec("echo 1 > one; echo 2 > two; echo log > debug.log; rm README.md")
    page.goto(ui.address)
    press(page, "Apply…")
    expect(listed(page)).to_have_text(["README.md", "one", "two"])
    expect(page.locator("#review .remark")).to_contain_text("debug.log")
    assert not (workspace / "one").exists()

    page.get_by_label("README.md").uncheck()
    main.exec("echo unseen > two")
    press(page, "Apply 2 files")
    expect(page.locator("#review .problem")).to_contain_text("two in a way that you did not")
    expect(page.locator("#review .text.plus")).to_have_text(["1", "unseen"])
    assert not (workspace / "one").exists()
    press(page, "Apply 2 files")
    expect(page.locator("#reports")).to_contain_text("2 files changed in the workspace")
    assert (workspace / "two").read_text() == "unseen\n"
    assert (workspace / "README.md").exists()

    row(page, "echo unseen").click()
    press(page, "Apply…")
    page.get_by_label("Include what Git ignores").check()
    expect(listed(page)).to_have_text(["README.md", "debug.log"])


def test_conflicts_are_shown_and_need_a_choice(page, ui, repo, main, workspace):
    other = repo.fork(main, "other")
    main.exec("sed -i s/hello/main/ README.md")
    other.exec("sed -i s/hello/other/ README.md; echo new > new")
    (workspace / "README.md").write_text("# Greeter\n\nSays mine.\n")
    page.goto(ui.address)

    press(page, "Apply…")
    marked = ["<<<<<<< the workspace", "=======", "Says other.", ">>>>>>> other", "new"]
    expect(page.locator("#review .text.plus")).to_have_text(marked)
    expect(page.locator("#review [type=submit]")).to_be_disabled()
    page.get_by_label("Keep the version of my files").check()
    expect(page.locator("#review .stays")).to_contain_text("README.md")
    press(page, "Apply 1 file")
    expect(page.locator("#reports")).to_contain_text("Settled in favour of the workspace")
    assert "Says mine." in (workspace / "README.md").read_text()

    before = main.head
    press(page, "Merge…")
    expect(page.locator("#review .text.plus").first).to_have_text("<<<<<<< main")
    page.get_by_label("Take the version of other").check()
    expect(page.locator("#review .text.minus")).to_have_text("Says main.")
    assert main.head == before
    press(page, "Merge")
    expect(row(page, "merge other").locator(".tag").first).to_have_text("main")
    assert main.read_file("README.md").endswith(b"Says other.\n")


def test_a_double_click_acts_once_and_undoing_an_apply_asks(page, ui, repo, main, workspace):
    main.exec("echo 1 > one")
    repo.apply(main)
    repo.fork(main, "first")
    page.goto(ui.address)
    press(page, "Fork…")
    page.get_by_role("button", name="Fork", exact=True).dblclick()
    expect(page.locator("#status")).to_contain_text("3 branches")
    finish_operation(page)

    # The second click comes late enough to find the next operation on offer.
    page.locator("#undo").hover()
    for clicks in (1, 2):
        page.mouse.down(click_count=clicks)
        page.mouse.up(click_count=clicks)
        expect(page.locator("#undo")).to_have_attribute("title", "undo: fork main as first")
        finish_operation(page)
    page.keyboard.press("ArrowDown")
    expect(page.locator(".row[aria-selected=true]")).to_contain_text("start from")
    assert [each.name for each in repo.branches()] == ["first", "main"]

    repo.undo()
    expect(page.locator("#undo")).to_have_attribute("title", "undo: apply main")
    page.locator("#undo").dblclick()
    expect(listed(page)).to_have_text(["one"])
    assert (workspace / "one").exists()
    press(page, "Undo", within="#review")
    expect(page.locator("#reports")).to_contain_text("Undid apply main")
    assert not (workspace / "one").exists()

    press(page, "Revert…")
    expect(page.locator("#revert option")).to_have_text("main (leaves 1 step behind)")
    main.note("one more")
    expect(page.locator("#revert option")).to_have_text("main (leaves 2 steps behind)")


def test_a_conflict_that_takes_no_markers_says_why(page, ui, repo, workspace):
    def add_table(name):
        with closing(sqlite3.connect(workspace / "dev.db")) as database:
            database.execute(f"create table {name} (a)")

    (workspace / "dev.db-shm").touch()
    add_table("first")
    change = "import sqlite3; sqlite3.connect('dev.db').execute('create table theirs (a)')"
    repo.branch("main").exec(f'{sys.executable} -c "{change}"; echo 1 > one')
    add_table("mine")
    mine = (workspace / "dev.db").read_bytes()
    page.goto(ui.address)
    press(page, "Apply…")
    expect(page.locator("#review .files .error")).to_contain_text("A database (dev.db) moves whole")
    page.get_by_label("Keep the version of my files").check()
    press(page, "Apply 1 file")
    expect(page.locator("#reports")).to_contain_text("1 file changed")
    assert (workspace / "dev.db").read_bytes() == mine

"""Backends under a real agent on a stored branch. The model is scripted."""

from forkback import CompositeBackend, FilesystemBackend, StoreBackend, create_deep_agent
from forkback.backends import operations
from forkback.backends.protocol import Scope
from forkback.testing import ScriptedModel


def call(name: str, file_path: str, **args) -> dict:
    return {"name": name, "args": {"file_path": file_path, **args}}


def run(branch, backend, *calls) -> list:
    model = ScriptedModel([{"tool_calls": list(calls)}, {"text": "Done."}])
    result = create_deep_agent(model, backend=backend).run("Go", branch=branch)
    assert result.output == "Done."
    return [message for message in result.messages if message.role == "tool"]


def test_a_revert_from_another_process_takes_back_each_route(main, root, cli):
    store, start = StoreBackend(), main.head
    backend = CompositeBackend(routes={"/disk/": FilesystemBackend(root), "/memories/": store})
    paths = ["new.txt", "/disk/ours", "/disk/shared", "/memories/a"]
    run(main, backend, *(call("write_file", path, content="ours") for path in paths))
    assert main.exec("cat new.txt").output == "ours"
    assert operations.read_text(store.bind(Scope()), "a") == "ours"
    (root / "shared").write_text("theirs")

    done = cli("revert", "main", start.id)
    assert f"left as it is: {root}/shared" in done.stdout + done.stderr
    assert {path.name: path.read_text() for path in root.iterdir()} == {"shared": "theirs"}
    assert store.bind(Scope()).walk("/") == []
    assert main.exec("test -e new.txt").exit_code == 1


def test_edits_of_one_turn_land_in_order_and_an_error_does_not_stop_them(main, root, workspace):
    (root / "out").symlink_to(workspace)
    (root / "a").write_bytes(b"one\r\n")
    results = run(
        main,
        FilesystemBackend(root),
        call("edit_file", "a", old_string="one", new_string="two"),
        call("read_file", "out/README.md"),
        call("edit_file", "a", old_string="two", new_string="two\nthree"),
    )
    assert [result.is_error for result in results] == [False, True, False]
    assert (root / "a").read_bytes() == b"two\r\nthree\r\n"


def test_file_tools_in_the_sandbox_replay_and_leave_the_workspace_alone(repo, main, workspace):
    run(
        main,
        None,
        call("edit_file", "src/app.py", old_string="Hello", new_string="Hi"),
        call("delete", "README.md"),
    )
    assert main.exec("grep -c Hi, src/app.py; ls").output == "1\nsrc\n"
    assert (workspace / "README.md").exists()
    assert repo.replay(main.head, verify=True).differs is None


def test_commands_cannot_read_the_default_store(main, forkback_home):
    operations.write_file(StoreBackend().bind(Scope()), "a", "another user's memory")
    assert main.exec(f"grep -rl 'another user.s memory' {forkback_home}").output == ""

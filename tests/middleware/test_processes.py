import re
import sys

from forkback import create_deep_agent
from tests.support.agents import DONE, Recording, call, die, killed, results, steps, turn, use
from tests.support.programs import needs


def act(branch, name, **args):
    """Have an agent make one call, and give the result."""
    model = Recording(lambda messages: DONE if messages[-1].role == "tool" else use(name, **args))
    return results(create_deep_agent(model).run("go", branch=branch))[-1]


def start_repl(branch):
    started = act(branch, "start_process", command=f"exec {sys.executable} -q")
    return int(re.search(r"\d+", started)[0])


def read_until(branch, pid, text):
    assert any(text in act(branch, "read_process", pid=pid) for _ in range(500))


def test_a_server_is_listed_read_and_stopped(main):
    act(main, "execute", command="(sleep 0.1; echo ready; exec sleep 600) &")
    pid = int(act(main, "list_processes").split()[0])
    read_until(main, pid, "ready")
    act(main, "stop_process", pid=pid)
    assert act(main, "list_processes") == "No background process is running."


def test_an_unknown_pid_is_an_error_for_the_model(main):
    assert re.match("Error: .*4242", act(main, "stop_process", pid=4242))


def test_a_repl_forks_with_its_variables(repo, main):
    needs("criu")
    pid = start_repl(main)
    read_until(main, pid, ">>>")
    act(main, "write_process", pid=pid, text="x = 6\n")
    fork = repo.fork(steps(main, "tool")[-1], "fork")
    assert "42" in act(main, "write_process", pid=pid, text="x *= 7; x\n")
    assert "600" in act(fork, "write_process", pid=pid, text="x * 100\n")


def test_a_repl_outlives_a_killed_agent(workspace):
    def crash() -> str:
        """Kill the agent."""
        die()
        return "alive"

    def script(messages):
        done = [message.text for message in messages if message.role == "tool"]
        if not done:
            return use("start_process", command=f"exec {sys.executable} -q")
        pid = int(re.search(r"\d+", done[0])[0])
        if len(done) == 1:
            return use("write_process", pid=pid, text="x = 6\n")
        if len(done) == 2:
            return use("crash")
        if len(done) == 3:
            return use("write_process", pid=pid, text="x * 7_000\n")
        return DONE if "42000" in done[-1] else use("read_process", pid=pid)

    agent = create_deep_agent(Recording(script), [crash])
    with killed(workspace, agent) as repo:
        result = agent.run(branch=repo.branch("main"))
        assert "42000" in results(result)[-1]
        assert [each.restarted for each in repo.ps()] == [""] * len(repo.ps())


def test_without_criu_the_model_hears_of_a_restart(monkeypatch, repo, main):
    monkeypatch.setenv("FORKBACK_CRIU", "/nonexistent/criu")
    act(main, "execute", command="sleep 600 &")
    fork, model = repo.fork(main.head, "fork"), Recording(lambda messages: DONE)
    create_deep_agent(model).run("go", branch=fork)
    assert "restarted, not restored" in model.requests[0].messages[-1].text
    assert "restarted" in act(fork, "list_processes")


def test_reads_beside_writes_lose_no_file_and_no_process(main):
    def helper(name):
        write = call("execute", command=f"echo {name} >> log")
        model = Recording(*[turn(call("ls"), call("list_processes"), write)] * 5, DONE)
        return {"name": name, "description": "d", "system_prompt": "p", "model": model}

    main.exec("sleep 600 &")
    tasks = [call("task", description="x", subagent_type=name) for name in "abcd"]
    agent = create_deep_agent(Recording(turn(*tasks), DONE), subagents=[*map(helper, "abcd")])
    agent.run("go", branch=main)
    assert sorted(main.exec("cat log").output.split()) == sorted("abcd" * 5)
    assert "restarted" not in act(main, "list_processes")

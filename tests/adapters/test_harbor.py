"""Tasks in Harbor's format, through `harbor run`."""

import json
import os
import re
import shutil
import subprocess
import textwrap
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.files import remove_home
from tests.support.images import base_layer, has_real_users
from tests.support.programs import needs

ENVIRONMENT = "forkback.integrations.harbor:ForkbackEnvironment"


@pytest.fixture
def write_task(tmp_path):
    def write(name, *, solution, test, settings="", files=None):
        scoring = f"if ({test}); then echo 1; else echo 0; fi >/logs/verifier/reward.txt"
        contents = {
            "instruction.md": "Make the test pass.",
            "task.toml": textwrap.dedent(settings),
            "solution/solve.sh": f"#!/bin/sh\n{solution}\n",
            "tests/test.sh": f"#!/bin/sh\n{scoring}\n",
            **{f"environment/{path}": text for path, text in (files or {}).items()},
        }
        (tmp_path / "tasks" / name / "environment").mkdir(parents=True)
        for path, text in contents.items():
            (file := tmp_path / "tasks" / name / path).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)

    return write


@pytest.fixture
def run(command, tmp_path):
    """Run all tasks, and return each trial's result with its folder."""

    def run(agent, *flags, env=None):
        job = tmp_path / "jobs" / os.urandom(4).hex()
        where = ("-p", "tasks", "-o", job.parent, "--job-name", job.name)
        command("harbor", "run", *where, "-a", agent, "-e", ENVIRONMENT, *flags, env=env)
        found = sorted(job.glob("*/result.json"))
        return [json.loads(path.read_text()) | {"folder": path.parent} for path in found]

    return run


def rewards(results):
    assert [result["exception_info"] for result in results] == [None] * len(results)
    return [result["verifier_result"]["rewards"]["reward"] for result in results]


def test_the_oracle_scores_1_and_the_no_op_0(images, write_task, run, trials):
    write_task(
        "greet",
        settings=f"""
            [environment]
            docker_image = "{images["root"]}"
            network_mode = "no-network"
            memory_mb = 512
            env = {{ WORD = "Hello" }}
        """,
        files={"data/name": "Ada"},
        solution='echo "$WORD $(cat data/name)" >>greeting; cp greeting /logs/artifacts',
        test="printf 'Helo\\nHello Ada\\n' | cmp - /app/greeting",
    )
    write_task(
        "users",
        settings=f"""
            [environment]
            docker_image = "{images["nobody"]}"
            workdir = "/srv/work"
            network_mode = "allowlist"
            allowed_hosts = ["*.example.test"]
            [verifier]
            user = "root"
        """,
        solution="id -un >who",
        test='[ "$(cat /srv/work/who) $(id -un)" = "nobody root" ]',
    )
    solved = run("oracle", "-k", "2")
    assert rewards(solved) == [1] * 4
    assert next(solved[0]["folder"].glob("artifacts/**/greeting")).read_text().endswith("Ada\n")

    branches = {branch.name: branch for branch in trials.branches()}
    prepared = [branches.pop(name).head for name in list(branches) if name.startswith("prepared")]
    assert len(prepared) == 2
    for result in solved:
        (branch,) = (branches[name] for name in branches if name.startswith(result["trial_name"]))
        assert len(set(prepared) & set(branch.log())) == 1
        commands = [getattr(step.event, "command", "") for step in branch.log()]
        assert all(any(name in line for line in commands) for name in ("solve.sh", "test.sh"))
        limits = (branch.permissions.hosts, branch.permissions.memory)
        is_greet = result["task_name"] == "greet"
        assert limits == (((), 512 << 20) if is_greet else (("*.example.test",), None))

    before = trials.branches()
    assert rewards(run("nop", "--ek", "keep=false")) == [0, 0]
    assert all(each.name.startswith("prepared") for each in set(trials.branches()) - set(before))


def test_trials_fork_a_database_that_was_installed_and_started_once(images, write_task, run):
    needs("criu")
    query = "su postgres -c 'psql -Atc \"%s\"'"
    rows = query % "select count(*) from orders"
    started = query % "select at = pg_postmaster_start_time() from began"
    write_task(
        "orders",
        settings=f'[environment]\ndocker_image = "{images["root"]}"',
        solution=query % "insert into orders values (1)",
        test=f'[ "$({rows}) $({started})" = "1 t" ]',
    )
    tables = "create table orders (n int); select pg_postmaster_start_time() as at into began"
    install = "apt-get install -y --no-download --no-install-recommends postgresql"
    setup = f"{install} && service postgresql start && {query % tables}"
    assert rewards(run("oracle", "-k", "3", "--ek", f"setup={setup}")) == [1] * 3


def test_a_dockerfile_is_built(write_task, run, tmp_path):
    needs("buildah")
    if os.geteuid() == 0 or not has_real_users():
        pytest.skip("buildah needs subordinate ids, and as root it would write to /var/lib")
    (settings := tmp_path / ".config/containers").mkdir(parents=True)
    (settings / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    steps = (
        "FROM scratch",
        "ADD base.tar /",
        "WORKDIR /made",
        "RUN echo seed >a",
        "ENV WORD=grown",
    )
    write_task(
        "built",
        files={"Dockerfile": "\n".join(steps)},
        solution="echo $WORD >>a",
        test="printf 'seed\\ngrown\\n' | cmp - /made/a",
    )
    (tmp_path / "tasks/built/environment/base.tar").write_bytes(base_layer())
    variables = {"STORAGE_DRIVER": "vfs", "BUILDAH_ISOLATION": "chroot"}
    try:
        assert rewards(run("oracle", "-k", "2", env=variables)) == [1, 1]
    finally:
        remove_home(tmp_path)


def test_a_timeout_ends_the_agent_and_compose_is_refused(images, write_task, run):
    write_task(
        "slow",
        settings=f'[environment]\ndocker_image = "{images["root"]}"\n[agent]\ntimeout_sec = 1',
        solution="touch begun; sleep 100",
        test="[ -e begun ] && ! ps | grep 'sleep 10[0]'",
    )
    write_task("several", files={"docker-compose.yaml": "services: {}"}, solution="", test="true")
    several, slow = run("oracle")
    assert "uses Docker Compose" in several["exception_info"]["exception_message"]
    assert slow["exception_info"]["exception_type"] == "AgentTimeoutError"
    assert slow["verifier_result"]["rewards"] == {"reward": 1}


def test_a_setup_that_hangs_ends_at_the_build_timeout(images, write_task, run, trials):
    settings = f'[environment]\ndocker_image = "{images["root"]}"\nbuild_timeout_sec = 2'
    write_task("stuck", settings=settings, solution="", test="true")
    results = run("nop", "-k", "2", "--ek", "setup=sleep 1000")
    failures = [result["exception_info"]["exception_type"] for result in results]
    assert failures == ["EnvironmentStartTimeoutError"] * 2 and not trials.ps()


@contextmanager
def model_that_says(text):
    """Terminus asks for whole answers, and the suite's usual server only streams."""
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"model": "mine", "choices": [choice]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_terminus_works_through_tmux(images, write_task, run, tmp_path):
    """This is Terminal-Bench's own agent. The host's tmux is put in place by the setup."""
    tmux = needs("tmux")
    libraries = re.findall(r"=> (/\S+)", subprocess.check_output(["ldd", tmux], text=True))
    settings = f'[environment]\ndocker_image = "{images["root"]}"'
    write_task("typed", settings=settings, solution="", test="grep -q Hello greeting")
    for path in (tmux, *libraries):
        shutil.copy(path, tmp_path / "tasks/typed/environment")
    setup = "mv tmux /usr/bin; mv -n *.so* /usr/lib; ldconfig"
    typed = [{"keystrokes": "sed -i s/Helo/Hello/ greeting\n", "duration": 1}]
    answer = {"analysis": "", "plan": "", "commands": typed, "task_complete": True}
    with model_that_says(json.dumps(answer)) as url:
        flags = ("-m", "openai/mine", "--ak", f"api_base={url}", "--ek", f"setup={setup}")
        quiet = ("--ak", "record_terminal_session=false")
        results = run("terminus-2", *flags, *quiet, env={"OPENAI_API_KEY": "none"})
    assert rewards(results) == [1]

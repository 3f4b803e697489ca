"""A Vite app with its PostgreSQL and Redis, driven by the command line that the wheel installs."""

import json
import re
import subprocess
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from tests.programs.catalog import PSQL, START_POSTGRES, START_REDIS, START_VITE
from tests.support.programs import needs

SHOP = {"items": ["kettle", "teapot"], "cart": "teapot"}


@pytest.mark.timeout(300)
def test_wrecked_app_is_reverted_and_two_forks_serve_their_own_edits(workspace, add_sample):
    command = needs("wheel")
    needs("redis")
    add_sample("app")

    def forkback(*arguments: str) -> str:
        done = subprocess.run([command, *arguments], cwd=workspace, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def sh(line: str, branch: str = "main") -> str:
        return forkback("exec", "-b", branch, "--", "bash", "-ec", line)

    def servers() -> dict:
        """Each server's first process, and why it was restarted. Its workers come and go."""
        return {
            (name[0], process["branch"]): (process["pid"], process["restarted"])
            for process in reversed(json.loads(forkback("ps", "--json")))
            if (name := re.search("bin/vite|bin/postgres|redis-server", process["command"]))
        }

    @contextmanager
    def browser(branch: str):
        forward = [command, "forward", branch, "0:5173"]
        with subprocess.Popen(forward, cwd=workspace, stdout=subprocess.PIPE, text=True) as process:
            try:
                address = re.search(r"127\.0\.0\.1:\d+", process.stdout.readline())[0]
                with httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as web:
                    yield web
            finally:
                process.terminate()

    sh(f"""{START_POSTGRES}{START_REDIS}; {START_VITE}
        {PSQL} -c "CREATE TABLE items AS SELECT unnest(ARRAY['kettle', 'teapot']) AS name"
        redis-cli set cart teapot
        node edit.mjs Working""")
    assert json.loads(sh("curl -fsS localhost:5173/api/shop")) == SHOP
    before = servers()
    assert len(before) == 3

    wrecked = sh(f"""{PSQL} -c 'DROP TABLE items'; redis-cli del cart; echo '<' > src/App.tsx
        until curl -sSI localhost:5173/src/App.tsx | grep ' 500 '; do sleep 0.05; done
        curl -sS localhost:5173/api/shop""")
    assert "does not exist" in wrecked

    forkback("revert", "--strict", "main", "main~1")
    assert servers() == before
    assert json.loads(sh("curl -fsS localhost:5173/api/shop")) == SHOP

    for name in ("red", "blue"):
        forkback("fork", "--strict", "main", name)
        edit = f"""{PSQL} -c "INSERT INTO items VALUES ('{name}')"
            redis-cli set cart {name} >/dev/null; node edit.mjs {name}"""
        assert sh(edit, name).strip() == "2"  # Vite remembers the edit before the wreck.
    forkback("stop", "blue")

    with ExitStack() as stack:
        pages = {name: stack.enter_context(browser(name)) for name in ("main", "red", "blue")}
        assert 'title = "Working"' in pages["main"].get("/src/App.tsx").text
        assert pages["main"].get("/api/shop").json() == SHOP
        for name in ("red", "blue"):
            assert f'title = "{name}"' in pages[name].get("/src/App.tsx").text
            shop = {"items": sorted([*SHOP["items"], name]), "cart": name}
            assert pages[name].get("/api/shop").json() == shop
    assert servers() == {
        (name, branch): (pid, "") for (name, _), (pid, _) in before.items() for branch in pages
    }
    assert '"Shop"' in (workspace / "src/App.tsx").read_text()

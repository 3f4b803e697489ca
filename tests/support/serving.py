"""Starting `forkback serve`, and using it as its users would."""

import copy
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx2

from forkback.sandbox.daemon.client import shut_down
from forkback.snapshot.files import remove

TOKENS = {name: f"token-of-{name}-0123456789" for name in ("ann", "bob", "fuzz")}


class Server:
    """It serves `folder/project`, with a home of its own."""

    def __init__(self, folder: Path, *arguments: str):
        self.workspace, self.home, self.tokens = (
            folder / "project",
            folder / "home",
            folder / "keys",
        )
        self.log = folder / "log"
        self._arguments = arguments
        self._port = 0
        lines = ["# As Notepad saves it.", "", *(f"{u}\t{t}  # hi" for u, t in TOKENS.items())]
        self.tokens.write_bytes("\r\n".join(lines).encode("utf-8-sig"))

    def __enter__(self):
        command = [Path(sys.executable).with_name("forkback"), "serve", *self._arguments]
        command += [f"--port={self._port}", f"--tokens={self.tokens}", "-C", self.workspace]
        variables = {"FORKBACK_HOME": str(self.home), "XDG_CONFIG_HOME": str(self.home / "config")}
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command,
                cwd=Path(__file__).parents[2],
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        with self.process.stdout:
            self.url = self.process.stdout.readline().strip()
        assert self.url.startswith("http://127.0.0.1:"), self.log.read_text()
        self._port = httpx2.URL(self.url).port
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(30)
        for store in self.home.glob("stores/*"):
            shut_down(str(store))
        remove(str(self.home))

    def restart(self, signal):
        self.process.send_signal(signal)
        self.process.wait(30)
        self.__enter__()

    @contextmanager
    def twin(self):
        """Another server on the same workspace and store."""
        other = copy.copy(self)
        other._port = 0
        try:
            yield other.__enter__()
        finally:
            other.process.terminate()
            other.process.wait(30)

    def user(self, name):
        headers = {"Authorization": f"Bearer {TOKENS[name]}"}
        return User(base_url=self.url, headers=headers, timeout=60, trust_env=False)


class User(httpx2.Client):
    def ask(self, path, body=None, *, status=200, **headers):
        response = self.post(path, json=body, headers=_named(headers))
        assert response.status_code == status, response.text
        return response.json()

    def start(self, prompt, **headers) -> str:
        return "/runs/" + self.ask("/runs", {"prompt": prompt}, **headers)["id"]

    def events(self, run, **headers):
        with self.stream("GET", f"{run}/events", headers=_named(headers)) as response:
            yield from httpx2.EventSource(response.raise_for_status())

    def until(self, run, text) -> list:
        """The events up to the first that holds this text. Then it hangs up."""
        seen = []
        for event in self.events(run):
            seen.append(event)
            if event.event == "model" and text in event.data:
                return seen
        raise AssertionError(f"{text} is not in {seen}")

    def finish(self, run) -> dict:
        list(self.events(run))
        return self.get(run).json()


def _named(headers):
    return {name.replace("_", "-"): value for name, value in headers.items()}

"""The servers that run in branches, at addresses that the user's browser can open."""

import re
import threading
from contextlib import ExitStack, suppress
from hashlib import sha256

from forkback.errors import BusyError, UsageError
from forkback.notices import Notices
from forkback.repo.processes import wake
from forkback.repo.repo import Repo, core_of, existing

_WEB_PORTS = (5173, 3000, 4200, 4321, 8080, 8000, 5000)
"""Where web pages are usually served in development, the likeliest first."""


class Apps:
    """Each port is forwarded once, and stays so until the viewer ends."""

    def __init__(self, repo: Repo) -> None:
        self._repo = repo
        self._lock = threading.Lock()
        self._forwards = ExitStack()
        self._host_ports: dict[tuple[str, int], int] = {}

    def close(self) -> None:
        self._forwards.close()

    def ports(self, branch: str) -> list[int]:
        """The ports on which a branch listens now. This wakes nothing."""
        driver = core_of(self._repo).driver
        ports = driver.sandbox(existing(self._repo, branch).name).ports() if driver else ()
        return [port for port in dict.fromkeys((*_WEB_PORTS, *ports)) if port in ports]

    def open(self, branch: str) -> dict[str, object]:
        """Wake a branch's processes, and give an address for each port that they listen on."""
        core = core_of(self._repo)
        core.require(branch)
        if not (core.driver and core.driver.capabilities.forwards_ports):
            raise UsageError("This driver cannot forward ports. Use a local driver to open an app.")
        notices: Notices = ()
        if branch not in core.driver.running():
            # If the branch is busy, whoever works there wakes it.
            with suppress(BusyError), core.locked_briefly(branch):
                notices = wake(core, branch, core.head(branch))
        servers = [(port, self._address(branch, port)) for port in self.ports(branch)]
        trouble = [notice for notice in notices if notice.code != "processes-restored"]
        return {"servers": servers, "notices": trouble}

    def _address(self, branch: str, port: int) -> str:
        """Cookies ignore ports, so each branch gets a host name of its own.

        Browsers take any name under `localhost` for the loopback, and for a site of its own.
        """
        with self._lock:
            if (branch, port) not in self._host_ports:
                forward = existing(self._repo, branch).forward(port)
                self._host_ports[branch, port] = self._forwards.enter_context(forward)
        words = re.findall("[a-z0-9]+", branch.lower()[-40:])
        digest = sha256(ascii((self._repo.workspace, branch)).encode()).hexdigest()[:8]
        return f"http://{'-'.join([*words, digest])}.localhost:{self._host_ports[branch, port]}/"

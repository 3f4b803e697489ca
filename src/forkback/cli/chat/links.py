"""The addresses that the chat offers: a branch's servers, and the viewer."""

from contextlib import ExitStack

from forkback.repo.repo import Branch, Repo, core_of


class Links(ExitStack):
    """They work until this is closed."""

    def __init__(self, repo: Repo) -> None:
        super().__init__()
        self._repo = repo
        self._servers: dict[tuple[str, int], str] = {}
        self._viewer = ""

    def viewer(self) -> str:
        from forkback.web.app import serving

        self._viewer = self._viewer or self.enter_context(serving(self._repo))
        return self._viewer

    def forward(self, branch: Branch, ports: str) -> str:
        """`ports` is as `forkback forward` takes it."""
        from forkback.cli.commands.processes import open_forward

        host_port, port = open_forward(self, branch, ports)
        self._servers[branch.name, port] = f"http://localhost:{host_port}"
        return self.describe(branch, port)

    def describe(self, branch: Branch, port: int) -> str:
        """A new link takes any free port, as the user's own server may need this number."""
        driver = core_of(branch).driver
        if driver and not driver.capabilities.own_ports:
            self._servers.setdefault((branch.name, port), f"http://localhost:{port}")
        if link := self._servers.get((branch.name, port)):
            return f"Port {port} of {branch.name} is at {link}"
        return self.forward(branch, f"0:{port}")


def ports_of(branch: Branch) -> tuple[int, ...]:
    driver = core_of(branch).driver
    return driver.sandbox(branch.name).ports() if driver else ()

"""What the flags and the TOML files come to, for a command that runs an agent."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from forkback.cli.commands.mcp import open_mcp
from forkback.cli.libraries import load_less
from forkback.cli.opening import open_branch, start_branch
from forkback.cli.options import named_image, named_permissions, open_repo
from forkback.cli.terminal import notify
from forkback.defaults import load_defaults
from forkback.repo.repo import Branch, core_of

if TYPE_CHECKING:
    from forkback.agent.agent import Agent
    from forkback.meta.budget import Budget


def _budget(flags: dict[str, Any]) -> "Budget | None":
    if all(limit is None for limit in flags.values()):
        return None
    from forkback.meta.budget import Budget

    return Budget(**{name.removeprefix("budget_"): limit for name, limit in flags.items()})


class Setup:
    """Making one opens the workspace and its MCP servers, which close with the command."""

    def __init__(
        self,
        *,
        model: str | None,
        custom: str | None,
        max_steps: int | None,
        apply: bool | None,
        trust_project: bool,
        ask: Sequence[str] = (),
        price: Sequence[float] | None = None,
        **limits: Any,
    ) -> None:
        """`limits` are those of `budget_options`."""
        if not custom:
            load_less()
        self._price = price
        self._permissions = named_permissions()
        self._image = named_image()
        self.opened: set[str] = set()
        """The flags narrow a branch only when it is first opened, so that `/allow` lasts."""
        self._ask = ask
        self.repo = open_repo()
        if driver := core_of(self.repo).driver:
            driver.warm_up()  # The daemon starts while the agent's libraries load.
        from forkback.agent.run import MAX_STEPS

        self.budget = _budget(limits)
        self.defaults = load_defaults(self.repo.workspace)
        self.model = model
        self.custom = custom
        self.max_steps = max_steps or self.defaults.max_steps or MAX_STEPS
        self.applies = self.defaults.apply if apply is None else apply
        self.servers = None if custom else open_mcp(self.repo, trust_project)

    def agent(self, name: str, model: str | None = None, **purpose: bool) -> "Agent[Any]":
        # The chat takes typing before the harness is imported.
        from forkback.cli.agents.choice import choose_agent

        given: dict[str, Any] = {"tools": self.servers.tools if self.servers else (), **purpose}
        model = model or self.model
        return choose_agent(
            self.repo,
            name,
            model,
            self.custom,
            self.defaults,
            ask=self._ask,
            price=self._price,
            **given,
        )

    def branch(self, name: str, *, syncing: bool = False) -> Branch:
        """Only a new branch gets the default permissions, as an older one may need more."""
        repo, usual = self.repo, self.defaults.permissions
        is_new = not core_of(repo).exists(name)
        wanted = self._permissions if is_new or name not in self.opened else None
        if is_new:
            wanted = self.defaults.permissions_with(wanted, repo.workspace)
        image = self._image if is_new or not self.opened else None
        if syncing:
            branch = start_branch(repo, name, wanted, image)
            notify(branch.notices)
        else:
            branch = open_branch(repo, name, wanted, image)
        self.opened.add(name)
        if usual and not is_new:
            present = branch.permissions
            if present.within(usual.resolved(repo.workspace)) != present:
                notify(
                    [
                        f"{name} allows more than your defaults, which are for new branches. "
                        f"Its permissions are: {present.describe()}. Flags narrow them."
                    ]
                )
        return branch

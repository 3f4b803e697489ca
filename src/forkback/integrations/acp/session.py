"""An editor's session: a branch, with its agent and its MCP servers."""

from collections.abc import Sequence
from contextlib import ExitStack

from acp import schema

from forkback.agent.agent import definition_of
from forkback.agent.folds import Folds
from forkback.errors import UsageError
from forkback.integrations.acp.setup import Setup
from forkback.integrations.acp.view import View
from forkback.repo.repo import Branch, Repo, core_of

MODEL = "model"


class Session:
    """Its methods block. It has no branch until it needs one, as many sessions are never used."""

    def __init__(
        self, setup: Setup, repo: Repo, root: str, name: str, editors_servers: Sequence[object]
    ) -> None:
        self._setup = setup
        self.repo = repo
        self.name = name
        self.view = View(repo, root)
        self.defaults = setup.defaults(repo.workspace)
        self.applies = self.defaults.apply
        self.allowed: set[str] = set()
        """The tools that the user has allowed for as long as it stays open."""
        self._models = setup.choices(self.defaults)
        self._branch: Branch | None = None
        with ExitStack() as stack:
            self._servers = stack.enter_context(setup.servers(repo.workspace, editors_servers))
            last = self._last_model()
            self._use(last if last in self._models else next(iter(self._models), None))
            stack.pop_all()
        self.notices = [*repo.notices, *self._servers.notices]
        """They wait for the next prompt, as an editor shows nothing in between."""

    @property
    def exists(self) -> bool:
        return core_of(self.repo).exists(self.name)

    @property
    def model(self) -> str:
        return definition_of(self.agent).model.name

    def branch(self) -> Branch:
        if self._branch is None:
            self._branch = self._setup.open_branch(self.repo, self.name)
            self.notices += self._branch.notices
        return self._branch

    def take_notices(self) -> list[str]:
        notices, self.notices = self.notices, []
        return notices + self._servers.take_notices()

    def options(self) -> list[schema.SessionConfigOptionSelect | schema.SessionConfigOptionBoolean]:
        offered = [schema.SessionConfigSelectOption(value=name, name=name) for name in self._models]
        return [
            schema.SessionConfigOptionSelect(
                id=MODEL, name="Model", category=MODEL, current_value=self.model, options=offered
            )
        ]

    def choose(self, model: object) -> None:
        if not isinstance(model, str) or model not in self._models:
            raise UsageError(f"{model!r:.80} is not on offer. Use: {', '.join(self._models)}.")
        self._use(model)

    def close(self) -> None:
        """Its background processes are parked, and wake if it is loaded again."""
        with self._servers:
            if self._branch and self.exists:
                self.repo.stop(self._branch)

    def _use(self, name: str | None) -> None:
        model, tools = self._models.get(name or ""), self._servers.tools
        self.agent = self._setup.agent_for(self.repo, self.name, model, self.defaults, tools)
        self._models.setdefault(self.model, self.model)

    def _last_model(self) -> str | None:
        if not self.exists:
            return None
        configured = Folds(self.repo, {}).state_at(self.repo.resolve(self.name)).configured
        return configured.model if configured else None

"""An environment for mini-swe-agent, in which each of its commands is a step."""

import os
import platform
import weakref
from typing import Any

from pydantic import Field

from forkback.integrations.trials import Trial, TrialOptions, as_line
from forkback.repo.repo import Branch

try:
    from minisweagent.exceptions import Submitted
except ImportError as error:
    raise ImportError("This needs an extra: pip install 'forkback[mini-swe-agent]'") from error

__all__ = ["ForkbackEnvironment"]

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class ForkbackConfig(TrialOptions, frozen=True):
    """The added fields mean what they do in mini-swe-agent's Docker environment."""

    cwd: str = ""
    env: dict[str, str] = Field(default_factory=dict)
    forward_env: tuple[str, ...] = ()
    timeout: float = 30
    interpreter: tuple[str, ...] = ()


class ForkbackEnvironment:
    def __init__(self, **options: Any) -> None:
        self.config = ForkbackConfig(**options)
        shared = TrialOptions(**self.config.model_dump(include=set(TrialOptions.model_fields)))
        trial = Trial(shared, "mini")
        trial.start()
        self.branch: Branch = trial.branch
        # The framework's runners never call `cleanup`, so it also runs when they let go or exit.
        self.cleanup = weakref.finalize(self, trial.end)

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        config, command = self.config, action.get("command", "")
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        seconds = timeout or config.timeout
        try:
            done = self.branch.exec(
                as_line([*config.interpreter, command]) if config.interpreter else command,
                cwd=cwd or config.cwd or None,
                env=forwarded | config.env,
                timeout=seconds or None,
            )
        except ValueError as error:  # The model can mend such a command, as one with a zero byte.
            return {"output": "", "returncode": -1, "exception_info": str(error)}
        if done.timed_out:
            problem = f"The command timed out after {seconds:g} seconds."
            return {"output": done.output, "returncode": -1, "exception_info": problem}
        first, _, submission = done.output.lstrip().partition("\n")
        if first.strip() == _SUBMIT and done.exit_code == 0:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        return {"output": done.output, "returncode": done.exit_code, "exception_info": ""}

    def get_template_vars(self, **extra: Any) -> dict[str, Any]:
        cwd = self.config.cwd or self.branch.workdir
        return self.config.model_dump() | platform.uname()._asdict() | {"cwd": cwd} | extra

    def serialize(self) -> dict[str, Any]:
        config = {
            "environment": self.config.model_dump(mode="json"),
            "environment_type": f"{type(self).__module__}.{type(self).__name__}",
        }
        place = {"workspace": self.branch.repo.workspace, "branch": self.branch.name}
        return {"info": {"config": config, "forkback": place}}

"""A sandbox for Inspect, which finds it under the name `forkback`."""

import errno
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, overload

from pydantic import BaseModel

from forkback.errors import UsageError
from forkback.integrations.trials import Streams, Trial, TrialOptions, as_line
from forkback.repo.repo import Branch
from forkback.sandbox.protocol import NOT_STARTED

try:
    from inspect_ai import util as their
    from inspect_ai.log import transcript
except ImportError as error:
    raise ImportError("This needs an extra: pip install 'forkback[inspect]'") from error

__all__ = ["ForkbackSandbox", "TrialOptions"]

_NOT_EXECUTABLE = 126


@their.sandboxenv(name="forkback")
class ForkbackSandbox(their.SandboxEnvironment):
    """A sample is a fork of its task's prepared state, and each of its commands is a step."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self._trial = trial

    @property
    def branch(self) -> Branch:
        return self._trial.branch

    @classmethod
    def config_files(cls) -> list[str]:
        """Compose files are named so that their tasks are refused, and not run with no image."""
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return TrialOptions(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: BaseModel | str | None, metadata: dict[str, str]
    ) -> dict[str, their.SandboxEnvironment]:
        await (trial := Trial(_options(config), task_name)).astart()
        workspace, name = trial.branch.repo.workspace, trial.branch.name
        transcript().info({"workspace": workspace, "branch": name}, source="forkback")
        return {"default": cls(trial)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: BaseModel | str | None,
        environments: dict[str, their.SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).end()

    async def end(self) -> None:
        await self._trial.aend()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> their.ExecResult[str]:
        if any("\0" in word for word in cmd):
            raise ValueError("embedded null byte")  # Inspect shows the model an error of this text.
        streams = Streams(0, their.SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE)
        with _as_user(user):
            done = await self.branch.aexec(
                as_line(cmd),
                stdin=input,
                cwd=cwd,
                env=env,
                user=user,
                timeout=timeout or None,
                on_output=streams.add,
            )
        stdout, stderr = streams.texts()
        if done.timed_out:
            text = f"The command timed out after {timeout} seconds."
            raise their.SandboxTimeoutError(text, stdout + stderr, reason="command")
        refusal = f"{cmd[0]}: {os.strerror(errno.EACCES)}"
        if done.exit_code == _NOT_EXECUTABLE and refusal in stderr:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return their.ExecResult(done.exit_code == 0, done.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        self._check_enforceable(user)
        with _as_user(user):
            await self.branch.awrite_file(file, contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        self._check_enforceable(user)
        limits = their.SandboxEnvironmentLimits
        try:
            with _as_user(user):
                data = await self.branch.aread_file(
                    file, limit=limits.MAX_READ_FILE_SIZE, user=user
                )
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise their.OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from None
            raise
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> their.SandboxConnection:
        command = ["forkback", "-C", self.branch.repo.workspace, "shell", "-b", self.branch.name]
        return their.SandboxConnection(type="forkback", command=shlex.join(command))

    def _check_enforceable(self, user: str | None) -> None:
        if user in (None, "root", "0"):
            return
        notices = getattr(self.branch.log()[-1].event, "notices", ())
        if any(notice.code == "one-user" for notice in notices):
            raise their.SandboxUserUnsupportedError(
                f"This branch has one real user, so {user!r} cannot be kept from others' files."
            )


def _options(config: BaseModel | str | None) -> TrialOptions:
    """Text is a Dockerfile if it names a file, and else an image."""
    if isinstance(config, str) and not config.endswith((".yaml", ".yml")):
        is_file = os.path.isfile(config)
        config = TrialOptions(dockerfile=config) if is_file else TrialOptions(image=config)
    if not isinstance(config := config or TrialOptions(), TrialOptions):
        raise UsageError(
            "The forkback sandbox takes an image, a Dockerfile or TrialOptions, and no Compose "
            f"file. It was given {config!r:.200}."
        )
    if config.network is None and not config.revision:
        return config.model_copy(update={"network": "none"})  # As in Inspect's Docker sandbox.
    return config


@contextmanager
def _as_user(user: str | None) -> Iterator[None]:
    """A sandbox refuses a sound job only if it lacks the user, or cannot change to that."""
    try:
        yield
    except UsageError as error:
        if user is not None and NOT_STARTED in getattr(error, "__notes__", ()):
            raise their.SandboxUserUnsupportedError(str(error)) from error
        raise

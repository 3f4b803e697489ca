"""An environment for Harbor: `harbor run -e forkback.integrations.harbor:ForkbackEnvironment`."""

from pathlib import Path

from pydantic import Field

from forkback.errors import ForkbackError, UsageError
from forkback.integrations.trials import Streams, Trial, TrialOptions

try:
    from harbor.environments import definition
    from harbor.environments.base import BaseEnvironment, ExecResult
    from harbor.environments.capabilities import (
        EnvironmentCapabilities,
        EnvironmentResourceCapabilities,
    )
    from harbor.environments.options import EnvironmentOptions
    from harbor.models.trial.config import ResourceMode
except ImportError as error:
    raise ImportError(
        "This needs Python 3.12 and an extra: pip install 'forkback[harbor]'"
    ) from error

__all__ = ["ForkbackEnvironment"]

_OUTPUT_LIMIT = 64 << 20


class ForkbackOptions(EnvironmentOptions):
    workspace: str | None = Field(None, description="An empty folder whose store holds the trials.")
    setup: str | None = Field(None, description="A shell line to run once, before trials fork.")
    keep: bool = Field(True, description="Keep each trial's branch when the trial is over.")


class ForkbackEnvironment(BaseEnvironment):
    """A trial is a fork of its task's prepared state, and each of its commands is a step."""

    options_model = ForkbackOptions
    options: ForkbackOptions
    _trial: Trial | None = None

    @staticmethod
    def type() -> str:
        return "forkback"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        # Without `fractional_cpus` Harbor would refuse such a task, though no number is enforced.
        return EnvironmentResourceCapabilities(memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        if self._host_mounts:
            raise UsageError("Forkback mounts no folder of the host. Put its files in the image.")
        definition.require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    async def start(self, force_build: bool) -> None:
        # An error in `_validate_definition` would end the whole job, and here it ends one trial.
        if (self.environment_dir / definition.COMPOSE_FILE_NAME).exists():
            raise UsageError(
                f"{self.environment_name} uses Docker Compose, and Forkback runs one image for a "
                "task. Run this task in another environment."
            )
        folder, image = self.environment_dir, self.task_env_config.docker_image
        has_files = self._enable_environment_dir_upload and (
            definition.should_upload_environment_dir(folder, docker_image=image)
        )
        self._trial = Trial(
            self._trial_options(force_build),
            self.environment_name,
            name=self.session_id,
            files=folder if has_files else None,
        )
        await self._trial.astart()
        branch = self._trial.branch
        self.logger.debug(f"Its steps: forkback -C {branch.repo.workspace} log {branch.name}")
        made = await self.ensure_dirs(self._mount_targets(writable_only=True))
        if made and made.return_code:
            raise ForkbackError(f"The folders for Harbor's logs could not be made: {made.stderr}")

    async def stop(self, delete: bool) -> None:
        """Harbor asks to `delete` by default. The steps are what users want, so `keep` decides."""
        if self._trial:
            await self._trial.aend()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        streams = Streams(0, _OUTPUT_LIMIT)
        done = await self._started().branch.aexec(
            command,
            cwd=cwd or self.task_env_config.workdir,
            env=self._merge_env(env),
            timeout=timeout_sec or None,
            user=self._resolve_user(user),
            on_output=streams.add,
        )
        if done.timed_out:  # Harbor's agents expect what its Docker environment raises.
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        stdout, stderr = streams.texts()
        return ExecResult(stdout=stdout, stderr=stderr, return_code=done.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        """Harbor's copies are root's, as those of `docker cp` are, whoever the image's user is."""
        await self._started().branch.aupload(source_path, target_path, user="root")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._started().branch.adownload(source_path, target_path, user="root")

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.download_file(source_dir, target_dir)

    def _trial_options(self, force_build: bool) -> TrialOptions:
        folder, config = self.environment_dir, self.task_env_config
        is_prebuilt = definition.should_use_prebuilt_docker_image(
            folder, docker_image=config.docker_image, force_build=force_build
        )
        megabytes = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        hosts = tuple(self.network_policy.allowed_hosts)
        return TrialOptions(
            image=config.docker_image if is_prebuilt else None,
            dockerfile=None if is_prebuilt else str(folder / definition.DOCKERFILE_NAME),
            # A workspace cannot be the root, though commands can still start there.
            workdir=None if config.workdir == "/" else config.workdir,
            workspace=self.options.workspace,
            setup=self.options.setup,
            network=None if self._network_is_public else hosts or "none",
            memory=megabytes << 20 if megabytes else None,
            keep=self.options.keep,
        )

    def _started(self) -> Trial:
        if self._trial is None:
            raise UsageError("This environment has not started. Await start() first.")
        return self._trial

"""Runloop's devboxes and their disk snapshots."""

import posixpath
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from runloop_api_client import NotFoundError, Runloop, omit
from runloop_api_client.lib.polling import PollingConfig
from runloop_api_client.types.shared_params import LaunchParameters

from forkback.errors import ForkbackError
from forkback.sandbox.remote.vendor import WAIT, Machine, Order, require_key

_NAME = "forkback"
_OFFLINE = "forkback-offline"
_POLLING = PollingConfig(max_attempts=WAIT)


class Adapter:
    def __init__(self) -> None:
        require_key("runloop", "RUNLOOP_API_KEY")
        self._client = Runloop()

    def check(self) -> None:
        self._client.devboxes.list(limit=1)

    def create(self, order: Order) -> Machine:
        launch: LaunchParameters = {
            "user_parameters": {"username": "root", "uid": 0},
            "lifecycle": {
                "after_idle": {"idle_time_seconds": order.idle_seconds, "on_idle": "shutdown"}
            },
        }
        if order.offline:
            launch["network_policy_id"] = self._offline_policy()
        devbox = self._client.devboxes.create(
            name=_NAME,
            snapshot_id=order.disk or omit,
            blueprint_name=omit if order.disk else order.image or omit,
            launch_parameters=launch,
        )
        return _Machine(self._client, devbox.id)

    def end(self, machine_id: str) -> None:
        if _Machine(self._client, machine_id).is_alive():
            self._client.devboxes.shutdown(machine_id, force="true")

    def delete_snapshot(self, snapshot_id: str) -> None:
        with suppress(NotFoundError):
            self._client.devboxes.disk_snapshots.delete(snapshot_id)

    def close(self) -> None:
        self._client.close()

    def _offline_policy(self) -> str:
        policies = self._client.network_policies
        for policy in policies.list(name=_OFFLINE):
            if not any(policy.egress.to_dict().values()):  # Someone may have edited it.
                return policy.id
        return policies.create(name=_OFFLINE, allow_all=False).id


class _Machine:
    def __init__(self, client: Runloop, devbox_id: str) -> None:
        self._devboxes = client.devboxes
        self.id = devbox_id
        self._home = ""

    def wait_until_ready(self) -> None:
        self._devboxes.await_running(self.id, polling_config=_POLLING)

    def is_alive(self) -> bool:
        try:
            return self._devboxes.retrieve(self.id).status not in ("shutdown", "failure")
        except NotFoundError:
            return False

    def run(self, argv: Sequence[str]) -> str:
        return "".join(self._execute(shlex.join(argv)))

    def upload(self, path: str, data: bytes) -> None:
        self._devboxes.upload_file(self.id, path=self._from_home(path), file=data)

    def download(self, path: str) -> bytes:
        return self._devboxes.download_file(self.id, path=self._from_home(path)).read()

    def snapshot(self) -> str:
        saved = self._devboxes.snapshot_disk_async(self.id, name=_NAME)
        self._devboxes.disk_snapshots.await_completed(saved.id, polling_config=_POLLING)
        return saved.id

    def _execute(self, command: str) -> tuple[str, str]:
        done = self._devboxes.execute_and_await_completion(
            self.id, command=command, polling_config=_POLLING
        )

        def whole(text: str | None, is_truncated: bool | None, stream: Callable[..., Any]) -> str:
            if not is_truncated:
                return text or ""
            with stream(done.execution_id, devbox_id=self.id) as chunks:
                return "".join(chunk.output for chunk in chunks)

        executions = self._devboxes.executions
        return (
            whole(done.stdout, done.stdout_truncated, executions.stream_stdout_updates),
            whole(done.stderr, done.stderr_truncated, executions.stream_stderr_updates),
        )

    def _from_home(self, path: str) -> str:
        """Runloop takes a file's path as relative to the home directory."""
        if not self._home:
            output, errors = self._execute("cd && echo && pwd -P")  # A login shell may print first.
            if not (home := output.strip().rpartition("\n")[2]).startswith("/"):
                raise ForkbackError(f"The runloop sandbox has no home for root: {errors[-500:]}")
            self._home = home
        return posixpath.relpath(path, self._home)

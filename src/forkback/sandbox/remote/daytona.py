"""Daytona's sandboxes. Their disks are saved as images, as its snapshots fix the network policy."""

import os
from collections.abc import Sequence
from contextlib import suppress

from daytona import Daytona, DaytonaNotFoundError, DaytonaV2Client
from daytona.v2 import Sandbox, SandboxTerminalStateError

from forkback.sandbox.remote.vendor import LIFETIME, WAIT, Machine, Order, require_key

_CREATE_SECONDS = 60
"""How long the SDK tries again when Daytona is busy. It may use them to wait for the start too."""


class Adapter:
    def __init__(self) -> None:
        require_key("daytona", "DAYTONA_API_KEY", "DAYTONA_JWT_TOKEN")
        self._root = Daytona()
        self._client = self._root.v2

    def check(self) -> None:
        self._client.list(limit=1)

    def create(self, order: Order) -> Machine:
        try:
            return _Machine(self._client, self._create(order))
        except SandboxTerminalStateError as error:  # It failed to start, but it exists.
            self.end(error.sandbox_id)
            raise

    def _create(self, order: Order) -> Sandbox:
        return self._client.create(
            order.disk or order.image or None,
            labels={"forkback": "true"},
            user="root",
            lifecycle_policy={
                "timeout_seconds": LIFETIME,
                "on_timeout": "delete",
                "idle_expiry_seconds": order.idle_seconds,
                "on_idle_timeout": "delete",
            },
            network_policy={"block_all": order.offline},
            wait_seconds=_CREATE_SECONDS,
            create_timeout_seconds=WAIT,
        )

    def end(self, machine_id: str) -> None:
        with suppress(DaytonaNotFoundError):
            self._client.delete(machine_id)

    def delete_snapshot(self, snapshot_id: str) -> None:
        with suppress(DaytonaNotFoundError):
            self._client.images.delete(snapshot_id)

    def close(self) -> None:
        self._root.close()


class _Machine:
    def __init__(self, client: DaytonaV2Client, sandbox: Sandbox) -> None:
        self._client = client
        self._sandbox = sandbox
        self.id = sandbox.id

    def wait_until_ready(self) -> None:
        if self._sandbox.state != "started":
            self._sandbox.wait(timeout=WAIT)

    def is_alive(self) -> bool:
        try:
            return self._client.get(self.id).state not in ("destroying", "destroyed", "error")
        except DaytonaNotFoundError:
            return False

    def run(self, argv: Sequence[str]) -> str:
        done = self._sandbox.exec(argv=argv)
        return done.stdout + done.stderr

    def upload(self, path: str, data: bytes) -> None:
        self._sandbox.fs.write_bytes(path, data)

    def download(self, path: str) -> bytes:
        return self._sandbox.fs.read_bytes(path)

    def snapshot(self) -> str:
        # One with no name would expire.
        image = self._sandbox.capture_image(name=f"forkback-{os.urandom(8).hex()}")
        return self._client.images.get(image.id, wait="ready", timeout=WAIT).id

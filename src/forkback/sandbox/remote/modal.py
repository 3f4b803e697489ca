"""Modal's sandboxes, and the images that their filesystems are saved as."""

from collections.abc import Sequence
from contextlib import suppress

import modal
from modal.exception import AuthError, NotFoundError

from forkback.errors import UsageError
from forkback.sandbox.remote.vendor import LIFETIME, WAIT, Machine, Order

_APP = "forkback"
_IMAGE = "python:3.12"


class Adapter:
    def __init__(self) -> None:
        try:
            self._app = modal.App.lookup(_APP, create_if_missing=True)
        except AuthError as error:
            raise UsageError(
                "The modal driver needs a key. Run `modal setup`, or set MODAL_TOKEN_ID and "
                f"MODAL_TOKEN_SECRET. Modal says: {error}"
            ) from None

    def check(self) -> None:
        modal.App.lookup(_APP)

    def create(self, order: Order) -> Machine:
        if order.disk:
            image = modal.Image.from_id(order.disk)
        else:
            image = modal.Image.from_registry(order.image or _IMAGE)
        sandbox = modal.Sandbox.create(
            *("sleep", "infinity"),
            app=self._app,
            image=image,
            timeout=LIFETIME,
            idle_timeout=order.idle_seconds,
            block_network=order.offline,
        )
        return _Machine(sandbox)

    def end(self, machine_id: str) -> None:
        with suppress(NotFoundError):
            modal.Sandbox.from_id(machine_id).terminate()

    def delete_snapshot(self, snapshot_id: str) -> None:
        with suppress(NotFoundError):
            modal.Image.objects.delete(snapshot_id)

    def close(self) -> None:
        """The SDK's one client serves the whole process."""


class _Machine:
    def __init__(self, sandbox: modal.Sandbox) -> None:
        self._sandbox = sandbox
        self.id = sandbox.object_id

    def wait_until_ready(self) -> None:
        """The first command waits."""

    def is_alive(self) -> bool:
        return self._sandbox.poll() is None

    def run(self, argv: Sequence[str]) -> str:
        process = self._sandbox.exec(*argv)
        return process.stdout.read() + process.stderr.read()

    def upload(self, path: str, data: bytes) -> None:
        self._sandbox.filesystem.write_bytes(data, path)

    def download(self, path: str) -> bytes:
        return self._sandbox.filesystem.read_bytes(path)

    def snapshot(self) -> str:
        return self._sandbox.snapshot_filesystem(WAIT, ttl=None).object_id

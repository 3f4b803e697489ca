"""What an adapter offers, and how its calls are made."""

import importlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol, TypeVar

from forkback.errors import ForkbackError, UsageError

LIFETIME = 24 * 3600
"""Seconds after which the vendor ends a machine, however busy."""
WAIT = 600
"""Seconds to wait for a machine or a snapshot to be ready."""

_Result = TypeVar("_Result")


class Order(NamedTuple):
    """The machine to make."""

    disk: str
    """The id of a snapshot to start from. With none it starts from `image`."""
    image: str
    """With none, the adapter's default."""
    offline: bool
    idle_seconds: int


class Machine(Protocol):
    """Its commands and files are root's."""

    id: str

    def wait_until_ready(self) -> None: ...

    def is_alive(self) -> bool: ...

    def run(self, argv: Sequence[str]) -> str:
        """Run a program to its end, and give its output and then its errors."""

    def upload(self, path: str, data: bytes) -> None: ...

    def download(self, path: str) -> bytes: ...

    def snapshot(self) -> str:
        """Save the disk and carry on. The id is ready for use, and does not expire."""


class Vendor(Protocol):
    def check(self) -> None:
        """Make a request that costs nothing, to try the key."""

    def create(self, order: Order) -> Machine:
        """Return soon, ready or not, so that it can be ended if it never gets ready."""

    def end(self, machine_id: str) -> None:
        """One that is gone already is no error."""

    def delete_snapshot(self, snapshot_id: str) -> None:
        """One that is gone already is no error."""

    def close(self) -> None: ...


def connect(name: str) -> Vendor:
    try:
        adapter = importlib.import_module(f"forkback.sandbox.remote.{name}")
    except ImportError as error:
        raise UsageError(
            f"The {name} driver needs an extra: pip install 'forkback[{name}]' ({error})"
        ) from None
    vendor: Vendor = adapter.Adapter()
    return vendor


def require_key(name: str, *variables: str) -> None:
    if not any(os.environ.get(each, "").strip() for each in variables):
        raise UsageError(f"The {name} driver needs a key. Set {variables[0]}.")


def begin(
    name: str, call: Callable[[], _Result], *, delays_exit: bool = False
) -> "Future[_Result]":
    """Call an SDK in a thread of its own, which Ctrl-C does not cut short.

    Nor has it an event loop, inside which the blocking SDKs refuse to work.
    """
    future: Future[_Result] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except ForkbackError as error:
            future.set_exception(error)
        except BaseException as error:
            failure = ForkbackError(
                f"A request to {name} failed: {type(error).__name__}: {str(error)[:500]}\n"
                "Nothing recorded is lost. Try again, or run `forkback doctor`."
            )
            failure.__cause__ = error
            future.set_exception(failure)

    threading.Thread(target=work, name=f"forkback-{name}", daemon=not delays_exit).start()
    return future

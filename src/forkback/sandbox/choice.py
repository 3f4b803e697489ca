"""Which driver runs a store's sandboxes."""

import os
import sys
import time
from contextlib import suppress
from importlib import import_module

from forkback.errors import UsageError
from forkback.sandbox.apparmor import python_command
from forkback.sandbox.protocol import Check, Driver
from forkback.sandbox.remote import VENDORS
from forkback.snapshot.store import Store
from forkback.store.location import forkback_home

_TRIAL = "import sys; sys.path.append(sys.argv[1]); import forkback.sandbox.trial as t; t.main()"
_RECORD, _RETRY_SECONDS = "driver-trial", 60
_working_devices: set[int] = set()
_flag: str | None = None


def prefer_driver(name: str) -> None:
    """Take `--driver` for every Repo that this process opens, those of a user's agent too."""
    global _flag
    _flag = name


def choose_driver(store: Store, workspace: str, name: str | None) -> Driver:
    name = name or _flag or os.environ.get("FORKBACK_DRIVER") or _best(store)
    if name == "linux":
        if sys.platform != "linux":
            raise UsageError("The linux driver needs Linux. Use --driver portable.")
        from forkback.sandbox.linux.driver import LinuxDriver

        return LinuxDriver(store, workspace)
    if name == "portable":
        from forkback.sandbox.portable.driver import PortableDriver

        return PortableDriver(store, workspace)
    if name in VENDORS:
        from forkback.sandbox.remote.driver import RemoteDriver

        return RemoteDriver(name, store, workspace)
    raise UsageError(f"There is no driver {name!r}. Use linux, portable, {', '.join(VENDORS)}.")


def explain_choice(store: Store, name: str) -> Check:
    """The first line of `doctor`."""
    if name != (best := _best(store)):
        return Check("driver", "ok", f"{name}, as asked for. The default here is {best}.")
    if not (obstacle := _obstacle(store)):
        return Check("driver", "ok", "linux, as namespaces and overlays work here")
    detail = f"portable, as the linux driver cannot run. {obstacle}"
    return Check("driver", "warning" if sys.platform == "linux" else "ok", detail)


def forget_trial() -> None:
    """Have the next choice try the machine again, as the user may just have changed it."""
    with suppress(FileNotFoundError):
        os.unlink(f"{forkback_home()}/{_RECORD}")


def _best(store: Store) -> str:
    return "portable" if _obstacle(store) else "linux"


def _obstacle(store: Store) -> str:
    """What stops the linux driver. A success is kept until the next boot, a failure briefly."""
    if sys.platform != "linux":
        return "It needs Linux."
    if (device := os.stat(store.path).st_dev) in _working_devices:
        return ""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            key = f"{boot.read().strip()} {os.geteuid()} {os.readlink('/proc/self/ns/mnt')}\n"
    except OSError:
        return "It needs /proc, and a kernel with namespaces."
    record = f"{forkback_home()}/{_RECORD}"
    obstacle = _recall(record, key)
    if obstacle is None:
        obstacle = _try_linux(store)
        with suppress(OSError), open(record, "w", encoding="utf-8") as file:
            file.write(key + obstacle)
    if not obstacle:
        _working_devices.add(device)
    return obstacle


def _recall(record: str, key: str) -> str | None:
    with suppress(OSError, ValueError), open(record, encoding="utf-8") as file:
        if file.readline() == key:
            obstacle = file.read()
            if not obstacle or time.time() - os.stat(record).st_mtime < _RETRY_SECONDS:
                return obstacle
    return None


def _try_linux(store: Store) -> str:
    import subprocess

    home = os.path.dirname(os.path.abspath(import_module("forkback").__path__[0]))
    command = [*python_command(), "-ISc", _TRIAL, home, store.path]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode == 0:
        return ""
    said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return said or f"A trial of it ended with status {done.returncode}."

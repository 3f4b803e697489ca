"""The real programs that some tests drive. `make test` gets them where it can."""

import os
import shutil
from collections.abc import Callable
from glob import glob
from pathlib import Path

import pytest


def _node_modules(variable: str, package: str) -> str | None:
    modules = os.environ.get(variable, "")
    return modules if modules and Path(modules, package).is_dir() and shutil.which("node") else None


def _harbor() -> str | None:
    folder = os.environ.get("FORKBACK_TEST_HARBOR", "")
    return folder if folder and Path(folder, "harbor").is_dir() else None


def _cached(path: str) -> str | None:
    found = Path(__file__).parents[2] / ".cache" / path
    return os.path.realpath(found) if found.exists() else None


def _postgres() -> str | None:
    # Debian keeps the server's programs off PATH.
    found = shutil.which("initdb") or max(glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return found and os.path.dirname(os.path.realpath(found))


def _kernel_can_checkpoint() -> bool:
    """This file exists exactly when the kernel was built with CONFIG_CHECKPOINT_RESTORE."""
    return os.path.exists("/proc/sys/kernel/ns_last_pid")


_FINDERS: dict[str, Callable[[], str | None]] = {
    "agents": lambda: _cached("agents/bin"),
    "app": lambda: _cached("app/node_modules"),
    "buildah": lambda: shutil.which("buildah"),
    "bwrap": lambda: shutil.which("bwrap"),
    "chromium": lambda: shutil.which("chromium-headless-shell"),
    "clients": lambda: _cached("bin/sshd") and _cached("bin"),
    "criu": lambda: shutil.which(os.environ.get("FORKBACK_CRIU") or "criu"),
    "debian": lambda: _cached("debian/root.tar"),
    "fish": lambda: shutil.which("fish"),
    "harbor": _harbor,
    "home": lambda: _cached("home/.complete") and _cached("home"),
    "ip": lambda: shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin"),
    "java": lambda: (compiler := shutil.which("javac")) and os.path.realpath(compiler),
    "mariadb": lambda: _cached("bin/mariadbd"),
    "musl": lambda: _cached("musl/busybox"),
    "nginx": lambda: shutil.which("nginx"),
    "node": lambda: shutil.which("node"),
    "npm": lambda: shutil.which("npm"),
    "postgres": _postgres,
    "protocols": lambda: _node_modules("FORKBACK_TEST_PROTOCOLS", "@agentclientprotocol"),
    "redis": lambda: shutil.which("redis-server"),
    "skopeo": lambda: shutil.which("docker-registry") and shutil.which("skopeo"),
    "socat": lambda: shutil.which("socat"),
    "strace": lambda: shutil.which("strace"),
    "temporal": lambda: shutil.which("temporal"),
    "tiny": lambda: _cached("tiny/usr/include") and _cached("tiny"),
    "tmux": lambda: shutil.which("tmux"),
    "vim": lambda: shutil.which("vim"),
    "vite": lambda: _node_modules("FORKBACK_TEST_VITE", "vite"),
    "weed": lambda: shutil.which("weed"),
    "wheel": lambda: _cached("wheel/bin/forkback"),
    "zsh": lambda: shutil.which("zsh"),
}


def needs(name: str) -> str:
    """The path of a program, for a test or fixture that cannot run without it.

    For npm packages it is a node_modules folder, and for "postgres" the folder of `initdb`.
    """
    if name == "criu" and not _kernel_can_checkpoint():
        pytest.skip("this kernel cannot checkpoint processes")
    path = _FINDERS[name]()
    if path is None:
        unavailable(f"{name} was not found; `scripts/get-tools {name}` gets it on Debian")
    return path


def unavailable(reason: str):
    """Skip the test, or fail it under .ci/run, where a skip would hide a broken set-up."""
    if os.environ.get("FORKBACK_TEST_STRICT"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)

"""Runs CRIU inside a sandbox, from the host's files, which no command can have changed."""

import os
import random
import re
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from io import FileIO
from pathlib import Path

from forkback.sandbox.linux import link
from forkback.sandbox.linux.container import Container, WaitingCriu
from forkback.sandbox.linux.init import SHELL_PIDS, Init
from forkback.sandbox.linux.link import Descriptors
from forkback.snapshot import files
from forkback.snapshot.checkpoints import NoCheckpointError

HOW_TO_GET = "Run `forkback setup`, or put CRIU 4.2.1 or later on PATH or in FORKBACK_CRIU"
NO_RINGS = Path(__file__).with_name("no_rings.c")
"""Code to preload into commands, which keeps them from what CRIU cannot dump."""
_HOST, _CHECKPOINTS, _WORK, _RUNTIME, _CONFIG = (
    f"/proc/self/fd/{number}" for number in range(3, 8)
)
# CRIU needs no TLS here. Starting GnuTLS takes time, and would read the branch's settings for it.
_VARIABLES = {"XDG_RUNTIME_DIR": _RUNTIME, "PATH": "/dev/null", "GNUTLS_NO_IMPLICIT_INIT": "1"}
_FEATURES = "criu.kdat"
"""CRIU's cache of what the kernel can do. Probing anew takes longer than a dump."""
# No plugins: /dev/pts is a directory where no command can put one.
_OPTIONS = (
    *("--no-default-config", "--unprivileged", "--manage-cgroups=ignore", "--network-lock=skip"),
    *("--file-locks", "--tcp-established", "--libdir=/dev/pts", "-v1", "--log-file=log"),
    f"--work-dir={_WORK}",
)


class Criu:
    def __init__(self, setting: str | None, search_path: str) -> None:
        found = shutil.which(setting or "criu", path=f"{search_path}:/usr/local/sbin:/usr/sbin")
        if not found:
            raise NoCheckpointError(
                f"there is no CRIU at {setting}" if setting else "CRIU is not installed"
            )
        self._command = _command_from_host(found, os.stat(found).st_mtime_ns)

    def dump(self, container: Container, directory: str) -> None:
        options = ["--leave-running", "--ghost-limit=1G", "--skip-in-flight", "--force-irmap"]
        options += (f"--tree={container.table.shell}", f"--images-dir={_CHECKPOINTS}")
        with _descriptors(container, directory) as descriptors:
            argv = [*self._command, "dump", *options, *_OPTIONS]
            status = container.ask(Init.dump, (argv, _VARIABLES), Descriptors(descriptors))
        _conclude(container, "dump", status)

    def stand_by(self, container: Container, checkpoints: str, old_shell: int = 0) -> WaitingCriu:
        """Load CRIU in an empty container, which is a quarter of a restore.

        It waits for its configuration on a pipe, to learn which of the `checkpoints` it is for.
        """
        container.end_all()
        shell = random.choice([pid for pid in SHELL_PIDS[1:] if pid != old_shell])
        argv = [*self._command, "restore", "-d", f"--config={_CONFIG}", *_OPTIONS]
        reader, writer = os.pipe()
        config = FileIO(writer, "w")
        with FileIO(reader), _descriptors(container, checkpoints) as descriptors:
            passed = Descriptors([*descriptors, reader])
            [parent] = container.ask(Init.begin_restore, shell, (argv, _VARIABLES), passed)
        container.waiting_criu = WaitingCriu(
            self._command, shell, config, socket.socket(fileno=parent)
        )
        return container.waiting_criu

    def restore(self, container: Container, directory: str, old_shell: int, next_pid: int) -> int:
        """Gives the id of the processes' new parent shell."""
        checkpoints, name = os.path.split(directory)
        waiting = container.waiting_criu
        if not waiting or waiting.command != self._command or waiting.shell == old_shell:
            waiting = self.stand_by(container, checkpoints, old_shell)
        container.waiting_criu, status = None, 1
        with waiting.parent, suppress(EOFError, ConnectionError):
            with waiting.config:
                waiting.config.write(f"images-dir {_CHECKPOINTS}/{name}\n".encode())
            link.send(waiting.parent, old_shell, next_pid)
            [status] = link.receive(waiting.parent)
            waiting.parent.recv(1)  # It closes once the shell holds its pipes.
        _conclude(container, "restore", status)
        return waiting.shell


@contextmanager
def _descriptors(container: Container, checkpoints: str) -> Iterator[list[int]]:
    known, learned = Path(_FEATURES), _learned_features(container)
    if known.exists() and not learned.exists():
        learned.write_bytes(known.read_bytes())
    with ExitStack() as stack:
        places = ("/", checkpoints, container.directory)
        yield [
            *(stack.enter_context(files.directory(place)) for place in places),
            container.control,
        ]


def _learned_features(container: Container) -> Path:
    return Path(f"/proc/self/fd/{container.control}/{_FEATURES}")


def _conclude(container: Container, action: str, status: int) -> None:
    known, learned = Path(_FEATURES), _learned_features(container)
    with suppress(OSError):
        if not known.exists() or known.read_bytes() != learned.read_bytes():
            shutil.copy(learned, unfinished := f"{container.directory}/{_FEATURES}")
            os.rename(unfinished, known)
    if status != 0:
        log = Path(container.directory, "log")
        text = log.read_text(errors="replace") if log.exists() else ""
        errors = re.findall(r"Error \((?!criu/(?:util|kerndat|net|tun)\.c)[^)]*\): (.*)", text)
        cause = errors[0][:200] if errors else f"status {status}"
        raise NoCheckpointError(f"CRIU could not {action} them ({cause})")


@lru_cache(maxsize=4)
def _command_from_host(path: str, _version: int) -> list[str]:
    """CRIU keeps capabilities, so it must not load libraries from the sandbox's own files.

    The loader says which program and libraries it really runs, even behind a launcher script.
    """
    try:
        env = {"LD_DEBUG": "libs", "PATH": os.defpath}
        trial = subprocess.run([path, "--version"], env=env, capture_output=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        raise NoCheckpointError(f"{path} does not run ({error})") from None
    if trial.returncode != 0:
        raise NoCheckpointError(f"{path} does not run (status {trial.returncode})")
    *stages, _ = re.split(r"transferring control: (.*)", os.fsdecode(trial.stderr))
    if not stages:
        return [_HOST + os.path.realpath(path)]
    libraries = re.findall(r"calling init: (/.*)", stages[-2])
    loader = next(each for each in libraries if os.path.basename(each).startswith("ld"))
    folders = dict.fromkeys(_HOST + os.path.realpath(os.path.dirname(each)) for each in libraries)
    program = _HOST + os.path.realpath(stages[-1])
    return [_HOST + os.path.realpath(loader), "--library-path", ":".join(folders), program]

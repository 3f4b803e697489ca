"""Runs CRIU inside a sandbox, from the host's files, which no command can have changed."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from forkback.sandbox.linux.cell import Cell
from forkback.snapshot import files
from forkback.snapshot.images import NoImageError

HOW_TO_GET = (
    "Install CRIU 4.2.1 or later, or run scripts/get-criu from Forkback's source, and put it on "
    "PATH or in FORKBACK_CRIU"
)
_HOST, _IMAGES, _WORK, _RUNTIME = (f"/proc/self/fd/{number}" for number in range(3, 7))
_FEATURES = "criu.kdat"
"""CRIU's cache of what the kernel can do. Probing anew takes longer than a dump."""
# No plugins: /dev/pts is a directory where no command can put one.
_OPTIONS = (
    *("--no-default-config", "--unprivileged", "--manage-cgroups=ignore", "--network-lock=skip"),
    *("--file-locks", "--tcp-established", "--libdir=/dev/pts", "-v1", "--log-file=log"),
    *(f"--images-dir={_IMAGES}", f"--work-dir={_WORK}"),
)


class Criu:
    def __init__(self, setting: str | None, search_path: str) -> None:
        found = shutil.which(setting or "criu", path=f"{search_path}:/usr/local/sbin:/usr/sbin")
        if not found:
            raise NoImageError(
                f"there is no CRIU at {setting}" if setting else "CRIU is not installed"
            )
        self._command = _command_from_host(found, os.stat(found).st_mtime_ns)

    def dump(self, cell: Cell, directory: str, watched: list[str]) -> None:
        """`watched` holds the paths that inotify watches, which CRIU cannot find on an overlay."""
        options = ["--leave-running", "--ghost-limit=1G", "--skip-in-flight", "--force-irmap"]
        options += (f"--irmap-scan-path={path}" for path in watched)
        tree = f"--tree={cell.table.shell}"
        with self._running(cell, directory, "dump", tree, *options) as (command, descriptors):
            status, _ = cell.ask("dump", *command, descriptors=descriptors)
        _check(cell, "dump", status)

    def restore(self, cell: Cell, directory: str, old_shell: int, next_pid: int) -> int:
        """Gives the id of the processes' new parent shell."""
        with self._running(cell, directory, "restore", "-d") as (command, descriptors):
            request = ("restore", old_shell, next_pid, *command)
            (status, shell), _ = cell.ask(*request, descriptors=descriptors)
        _check(cell, "restore", status)
        return int(shell)

    @contextmanager
    def _running(
        self, cell: Cell, directory: str, *arguments: str
    ) -> Iterator[tuple[tuple[list[str], dict[str, str]], list[int]]]:
        """The arguments and variables of a run, and its descriptors."""
        known, learned = Path(_FEATURES), Path(f"/proc/self/fd/{cell.control}/{_FEATURES}")
        if known.exists() and not learned.exists():
            learned.write_bytes(known.read_bytes())
        with ExitStack() as stack:
            places = ("/", directory, cell.directory)
            descriptors = [stack.enter_context(files.directory(place)) for place in places]
            env = {"XDG_RUNTIME_DIR": _RUNTIME, "PATH": "/dev/null"}
            yield ([*self._command, *arguments, *_OPTIONS], env), [*descriptors, cell.control]
        with suppress(OSError):
            if not known.exists() or known.read_bytes() != learned.read_bytes():
                shutil.copy(learned, unfinished := f"{cell.directory}/{_FEATURES}")
                os.rename(unfinished, known)


def _check(cell: Cell, action: str, status: int) -> None:
    if status != 0:
        log = Path(cell.directory, "log")
        text = log.read_text(errors="replace") if log.exists() else ""
        errors = re.findall(r"Error \((?!criu/(?:util|kerndat|net|tun)\.c)[^)]*\): (.*)", text)
        cause = errors[0][:200] if errors else f"status {status}"
        raise NoImageError(f"CRIU could not {action} them ({cause})")


@lru_cache(maxsize=4)
def _command_from_host(path: str, _version: int) -> list[str]:
    """CRIU keeps capabilities, so it must not load libraries from the sandbox's own files.

    The loader says which program and libraries it really runs, even behind a launcher script.
    """
    try:
        env = {"LD_DEBUG": "libs", "PATH": os.defpath}
        trial = subprocess.run([path, "--version"], env=env, capture_output=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        raise NoImageError(f"{path} does not run ({error})") from None
    if trial.returncode != 0:
        raise NoImageError(f"{path} does not run (status {trial.returncode})")
    *stages, _ = re.split(r"transferring control: (.*)", os.fsdecode(trial.stderr))
    if not stages:
        return [_HOST + os.path.realpath(path)]
    libraries = re.findall(r"calling init: (/.*)", stages[-2])
    loader = next(each for each in libraries if os.path.basename(each).startswith("ld"))
    folders = dict.fromkeys(_HOST + os.path.realpath(os.path.dirname(each)) for each in libraries)
    program = _HOST + os.path.realpath(stages[-1])
    return [_HOST + os.path.realpath(loader), "--library-path", ":".join(folders), program]

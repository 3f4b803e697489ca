"""What the frameworks' adapters share: a task is prepared once, and each trial forks it."""

import logging
import os
import re
import shlex
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel, model_validator

from forkback.errors import BusyError, ForkbackError
from forkback.repo.building import built
from forkback.repo.repo import Branch, Repo, core_of
from forkback.sandbox.output import Output
from forkback.sandbox.process import Stream
from forkback.store.location import forkback_home
from forkback.threads import in_thread, to_the_end
from forkback.trace.commit import Commit
from forkback.trace.permissions import Permissions

_log = logging.getLogger("forkback.trials")


class TrialOptions(BaseModel, frozen=True, extra="forbid"):
    """Where a task's trials start, and what they may use."""

    image: str | None = None
    dockerfile: str | None = None
    workdir: str | None = None
    workspace: str | None = None
    """The folder whose store holds the trials. Its files are laid over an image's workdir."""
    setup: str | None = None
    """A shell line that runs once. Each trial gets its files and the processes that it leaves."""
    revision: str | None = None
    """A step of the workspace's store to fork, in place of an image and a setup."""
    network: str | tuple[str, ...] | None = None
    memory: int | str | None = None
    keep: bool = True
    """Whether a trial's branch stays when the trial is over."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if self.image and self.dockerfile:
            raise ValueError("Give either image or dockerfile, not both.")
        if self.revision and (self.image or self.dockerfile or self.workdir or self.setup):
            raise ValueError("A revision is prepared already. Leave out the image and the setup.")
        return self


_Key = tuple[str, TrialOptions, Path | None]
_preparing: defaultdict[_Key, threading.Lock] = defaultdict(threading.Lock)
_prepared: dict[_Key, tuple[str, Commit]] = {}


class Trial:
    """One attempt at a task, in a branch of its own."""

    def __init__(
        self, options: TrialOptions, task: str, *, name: str = "", files: Path | None = None
    ) -> None:
        """The folder `files` is copied to the workdir before the setup runs."""
        self._options = options
        self._task = task
        self._name = name or task
        self._files = files
        self._repo: Repo | None = None
        self._branch: Branch | None = None
        self._in_setup: Branch | None = None

    @property
    def branch(self) -> Branch:
        if self._branch is None:
            raise ForkbackError(f"The trial {self._name} has not started, or is over.")
        return self._branch

    def start(self) -> None:
        options, name = self._options, unique_name(self._name)
        self._repo = repo = Repo.open(_workspace(options))
        try:
            if options.revision:
                permissions = _permissions(options)
                self._branch = repo.fork(
                    options.revision, name, permissions=permissions, logged=False
                )
            elif options.image or options.dockerfile or options.setup:
                self._branch = repo.fork(self._prepared_state(repo), name, logged=False)
            else:
                self._branch = self._new_branch(repo, name)
        except BaseException:
            self.end()
            raise
        _log_notices(self._branch)

    async def astart(self) -> None:
        try:
            await in_thread(self.start, on_cancel=self._interrupt_setup)
        except BaseException:
            await self.aend()
            raise

    def end(self) -> None:
        """Park the branch's processes, or discard it. A second call does nothing."""
        repo, branch, self._repo, self._branch = self._repo, self._branch, None, None
        if repo is None:
            return
        with repo:
            if branch not in repo.branches():
                return
            if not self._options.keep:
                repo.discard(branch, logged=False)
                return
            with suppress(BusyError):  # Somebody has gone on working there, as in a shell.
                repo.stop(branch)

    async def aend(self) -> None:
        await to_the_end(self.end)

    def _prepared_state(self, repo: Repo) -> Commit:
        """It is made again if the workspace has changed since, or if its branch is gone."""
        key = (core_of(repo).store.path, self._options, self._files)
        with _preparing[key]:
            name, commit = _prepared.get(key, ("", None))
            if commit and core_of(repo).exists(name) and not Branch(repo, name).unsynced():
                return commit
            branch = self._prepare(repo)
            _prepared[key] = branch.name, branch.head
            return branch.head

    def _prepare(self, repo: Repo) -> Branch:
        with self._new_branch(repo, unique_name(f"prepared-{self._task}")) as branch:
            _log_notices(branch)
            if self._files:
                branch.upload(self._files, branch.workdir)
            if self._options.setup:
                self._in_setup = branch
                done = branch.exec(self._options.setup)
                if done.exit_code:
                    raise ForkbackError(
                        f"The setup exited with {done.exit_code}. Its step is in the branch "
                        f"{branch.name} of {repo.workspace}. It ended with:\n{done.output[-2000:]}"
                    )
        return branch

    def _new_branch(self, repo: Repo, name: str) -> Branch:
        options = self._options
        with ExitStack() as stack:
            image = options.image
            if options.dockerfile:
                image = stack.enter_context(built(options.dockerfile))
            return repo.branch(
                name, permissions=_permissions(options), image=image, workdir=options.workdir
            )

    def _interrupt_setup(self) -> None:
        if self._in_setup and self._repo:
            self._in_setup.interrupt()


class Streams:
    """Gathers a command's output for a framework that wants more of it than a step keeps."""

    def __init__(self, start_size: int, end_size: int) -> None:
        self.stdout, self.stderr = Output(start_size, end_size), Output(start_size, end_size)

    def add(self, stream: Stream, data: bytes) -> None:
        (self.stdout if stream == "stdout" else self.stderr).add(data)

    def texts(self) -> tuple[str, str]:
        return self.stdout.kept.decode(errors="replace"), self.stderr.kept.decode(errors="replace")


def as_line(arguments: Sequence[str]) -> str:
    """With `exec`, the first word is a program, and never a shell's builtin or keyword."""
    return f"exec {shlex.join(arguments)}"


def unique_name(wanted: str) -> str:
    """A branch name that resembles any text."""
    words = re.findall(r"[A-Za-z0-9_]+", wanted)
    return f"{'-'.join(words)[:70] or 'trial'}-{os.urandom(4).hex()}"


def _workspace(options: TrialOptions) -> str:
    """An image's trials get an empty folder, so that none of the user's files end up in them."""
    if options.workspace:
        return os.path.expanduser(options.workspace)
    if not (options.image or options.dockerfile):
        return "."
    os.makedirs(path := f"{forkback_home()}/trials", exist_ok=True)
    return path


def _permissions(options: TrialOptions) -> Permissions | None:
    permissions = Permissions(network=options.network, memory=options.memory)
    return None if permissions == Permissions() else permissions


def _log_notices(branch: Branch) -> None:
    for notice in branch.notices:
        _log.info("%s: %s", branch.name, notice)

"""Several backends in one tree."""

import errno
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Never

from forkback.backends.branch import BranchBackend
from forkback.backends.flat import as_prefix
from forkback.backends.protocol import Backend, Files, Scope, home_of, refuse_options
from forkback.backends.state import StateBackend
from forkback.errors import UsageError
from forkback.sandbox.file_server import os_error
from forkback.sandbox.files import Entry


class CompositeBackend:
    """Sends each path to the route with the longest prefix, or else to `default`.

    A route's backend sees `/memories/a.md` as `/a.md`. The shell, if any, is the default's, and
    does not see the routes. With no `default`, it is the branch's own files.
    """

    def __init__(
        self,
        default: Backend | None = None,
        routes: Mapping[str, Backend] | None = None,
        **unsupported: Never,
    ) -> None:
        refuse_options(unsupported)
        given = {"/": checked_backend("default", default or BranchBackend())}
        for prefix, backend in (routes or {}).items():
            given[_checked_prefix(prefix)] = checked_backend(prefix, backend)
        # Composites within are taken apart, so that each backend is known by its whole prefix.
        self._routes: dict[str, Backend] = {}
        for prefix, backend in given.items():
            self._routes[prefix] = unrouted(backend)
            self._routes |= {prefix + path[1:]: each for path, each in routes_of(backend).items()}
        self._default = self._routes.pop("/")

    def bind(self, scope: Scope) -> Files:
        mounts = [_Mount("/", self._default.bind(scope), "")]
        for prefix, backend in self._routes.items():
            # All StateBackends of a branch share one set of files, so these keep their prefix.
            hidden = "" if isinstance(backend, StateBackend) else prefix.rstrip("/")
            mounts.append(_Mount(prefix, backend.bind(scope), hidden))
        return _CompositeFiles(mounts)


def unrouted(backend: Backend) -> Backend:
    """The backend that holds whatever no route leads away from."""
    if isinstance(backend, CompositeBackend):
        return backend._default  # noqa: SLF001 (a public member would be promised for good)
    return backend


def routes_of(backend: Backend) -> Mapping[str, Backend]:
    if isinstance(backend, CompositeBackend):
        return backend._routes  # noqa: SLF001 (a public member would be promised for good)
    return {}


def backend_at(backend: Backend, path: str) -> Backend:
    """The backend that holds the file at an absolute path."""
    routes = {"/": unrouted(backend), **routes_of(backend)}
    return routes[max(filter(path.startswith, routes), key=len)]


def goes_with_the_branch(backend: Backend) -> bool:
    """Whether its unrouted files fork and revert with the branch, under its permissions."""
    return isinstance(unrouted(backend), BranchBackend | StateBackend)


def checked_backend(what: str, backend: Backend) -> Backend:
    if isinstance(backend, type) or not hasattr(backend, "bind"):
        raise UsageError(f"{what} takes an instance, such as StateBackend(), not {backend!r:.80}.")
    return backend


def _checked_prefix(prefix: str) -> str:
    name = posixpath.normpath(prefix).strip("/")
    if not prefix.startswith("/") or not name:
        raise UsageError(f"A route is an absolute directory such as '/memories/', not {prefix!r}.")
    return f"/{name}/"


@dataclass(frozen=True, eq=False)
class _Mount:
    prefix: str
    files: Files
    hidden: str
    """The start of a path that the backend does not see."""

    def inner(self, path: str) -> str:
        return path.removeprefix(self.hidden) or "/"


class _CompositeFiles(Files):
    def __init__(self, mounts: list[_Mount]) -> None:
        self._mounts = sorted(mounts, key=lambda mount: -len(mount.prefix))
        self.cwd = mounts[0].files.cwd
        self.run_shell = mounts[0].files.run_shell

    def home(self) -> str:
        return home_of(self._owner("/").files)

    def read(self, path: str) -> bytes:
        mount = self._owner_of_file(path)
        return mount.files.read(mount.inner(path))

    def write(self, path: str, data: bytes) -> None:
        mount = self._owner_of_file(path)
        mount.files.write(mount.inner(path), data)

    def delete(self, path: str) -> None:
        mount = self._owner_of_file(path)
        mount.files.delete(mount.inner(path))

    def entries(self, path: str) -> list[Entry]:
        mount, prefix, found = self._owner(path), as_prefix(path), {}
        with self._maybe_only_routes(path):
            for inner, is_dir, size in mount.files.entries(mount.inner(path)):
                found[mount.hidden + inner] = Entry(mount.hidden + inner, is_dir, size)
        for route in self._routes_from(path):
            if name := route.prefix.removeprefix(prefix).partition("/")[0]:
                found[prefix + name] = Entry(prefix + name, is_dir=True)
        return list(found.values())

    def walk(self, path: str) -> list[str]:
        found: list[str] = []
        for mount, top in self._parts(path):
            with self._maybe_only_routes(top):
                paths = (mount.hidden + inner for inner in mount.files.walk(mount.inner(top)))
                found += [file for file in paths if self._owner(file) is mount]
        return found

    def scan(
        self, path: str, wanted: Callable[[str], bool], hints: Sequence[bytes]
    ) -> Iterator[tuple[str, bytes]]:
        for mount, top in self._parts(path):

            def is_wanted(inner: str, mount: _Mount = mount) -> bool:
                return self._owner(mount.hidden + inner) is mount and wanted(mount.hidden + inner)

            with self._maybe_only_routes(top):
                for inner, data in mount.files.scan(mount.inner(top), is_wanted, hints):
                    yield mount.hidden + inner, data

    def _owner(self, path: str) -> _Mount:
        return next(mount for mount in self._mounts if as_prefix(path).startswith(mount.prefix))

    def _owner_of_file(self, path: str) -> _Mount:
        if self._routes_from(path):
            raise os_error(errno.EISDIR)
        return self._owner(path)

    def _routes_from(self, path: str) -> list[_Mount]:
        """Those at or below a directory."""
        return [mount for mount in self._mounts if mount.prefix.startswith(as_prefix(path))]

    def _parts(self, path: str) -> list[tuple[_Mount, str]]:
        """Each backend that holds some of the tree at `path`, and where its part starts."""
        below = {mount: mount.prefix.rstrip("/") for mount in reversed(self._routes_from(path))}
        return list((below | {self._owner(path): path}).items())

    @contextmanager
    def _maybe_only_routes(self, path: str) -> Iterator[None]:
        """A directory that leads to a route exists, whether or not its backend has it."""
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            if not self._routes_from(path):
                raise

"""The defaults of the commands that run an agent: the user's TOML file, then the project's."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from forkback.backends.text import decode
from forkback.errors import UsageError
from forkback.trace.permissions import Access, Permissions

_MAX_BYTES = 256 << 10
_USERS_ALONE = ("allow", "apply")


class Defaults(Struct, frozen=True):
    model: Annotated[str, Meta(min_length=1)] | None = None
    max_steps: Annotated[int, Meta(ge=1)] | None = None
    apply: bool = False
    """Whether to write the changes to the workspace each time the agent is done."""
    ask: tuple[str, ...] = ()
    """Patterns of the tools that wait for approval, whatever `allow` says."""
    allow: tuple[str, ...] = ()
    """Patterns of the irreversible tools that do not."""
    permissions: Permissions | None = None
    """The permissions that a new branch gets."""

    def permissions_with(self, flags: Permissions | None, workspace: str) -> Permissions | None:
        """A flag replaces the default for the same path or setting, and leaves the others."""
        if not (flags and self.permissions):
            return flags or self.permissions
        usual, named = self.permissions.resolved(workspace), flags.resolved(workspace)
        given: dict[str, Any] = msgspec.to_builtins(named)
        for name in (access.name for access in Access):
            kept = [path for path in getattr(usual, name) if path not in named.paths]
            given[name] = [*kept, *getattr(named, name)]
        both = Permissions(**msgspec.to_builtins(usual) | given)
        return _as_spelled(both, workspace, self.permissions, flags)


def _as_spelled(resolved: Permissions, workspace: str, *sources: Permissions) -> Permissions:
    """Give the paths back their spelling, as an image has other symlinks than the host."""
    spelled = {
        Permissions(hidden=[path]).resolved(workspace).hidden[0]: path
        for source in sources
        for path in source.paths
    }
    paths = {
        access.name: [spelled.get(path, path) for path in getattr(resolved, access.name)]
        for access in Access
    }
    return replace(resolved, **paths)


def config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "forkback").expanduser()


def load_defaults(workspace: str) -> Defaults:
    """Anyone may have written the project's file, so it can only make the agent do less."""
    path = Path(workspace, ".forkback.toml")
    user, project = _read(config_folder() / "config.toml"), _read(path)
    widening = [key for key in _USERS_ALONE if getattr(project, key)]
    if project.permissions and project.permissions.allow_unenforced:
        widening.append("allow_unenforced")
    if (project.model or "").startswith("script:"):
        widening.append("a script as the model")
    if widening:
        raise UsageError(
            f"{path}: a project cannot set {', '.join(widening)}. "
            f"If you want that, move it to {config_folder()}/config.toml."
        )
    permissions = user.permissions
    if project.permissions:
        own, wanted = permissions or Permissions(), project.permissions.resolved(workspace)
        try:
            narrowed = own.resolved(workspace).narrowed(wanted)
        except UsageError as error:
            fact = str(error).partition(" The user can")[0]
            raise UsageError(f"{path}: {fact} Remove that, or grant it in your own file.") from None
        # The user's spelling wins, or a project could move their rule to another path of an image.
        permissions = _as_spelled(narrowed, workspace, project.permissions, own)
    return replace(
        user,
        model=project.model or user.model,
        max_steps=min(filter(None, (user.max_steps, project.max_steps)), default=None),
        ask=user.ask + project.ask,
        permissions=permissions,
    )


def _read(path: Path) -> Defaults:
    if not os.path.lexists(path):
        return Defaults()
    try:
        if not path.is_file():  # Skipping it would silently drop its approvals and permissions.
            raise ValueError("it is no file, nor a link to one")
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES or not (document := decode(data)):
            raise ValueError("it is not a text file of at most 256 KB")
        table = _parse(document.plain.replace("\r", "\n"))
        _check_keys(table, Defaults)
        _check_keys(table.get("permissions"), Permissions)
        return msgspec.convert(table, Defaults)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {str(error).replace('$.', '').rstrip('.')}.") from None


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if "\xa0" in text:  # Text copied from a web page has these, and editors hide them.
            raise ValueError(f"{error}. Replace each no-break space with a plain one") from None
        raise


def _check_keys(table: Any, shape: type[Struct]) -> None:
    """Refuse an unknown key, as a misspelt one would leave a tool unguarded or a path open."""
    known = shape.__struct_fields__
    for key in table if isinstance(table, dict) else ():
        if key not in known:
            raise ValueError(f"{key[:60]!r} is not a setting. Use: {', '.join(known)}")

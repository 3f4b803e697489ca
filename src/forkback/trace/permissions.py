"""What the commands and file tools of a branch may touch."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from forkback.errors import UsageError
from forkback.settings import quantity

_LINUX_BROWSERS = (".config/BraveSoftware", ".config/microsoft-edge", "snap/firefox")
_MACOS_BROWSERS = (
    *("Library/Safari", "Library/Containers/com.apple.Safari", "Library/Cookies"),
    *(
        f"Library/Application Support/{name}"
        for name in ("Google", "Chromium", "Firefox", "BraveSoftware", "Microsoft Edge", "Arc")
    ),
)
CREDENTIALS = (
    *(".ssh", ".gnupg", ".netrc", ".git-credentials", ".pgpass", ".pypirc", ".vault-token"),
    *(".aws", ".azure", ".kube", ".docker/config.json", ".oci", ".s3cfg", ".boto", ".modal.toml"),
    *(".config/gcloud", ".config/gh", ".config/glab-cli", ".config/rclone", ".config/op"),
    *(".config/git/credentials", ".cargo/credentials", ".cargo/credentials.toml"),
    *(".gem/credentials", ".terraform.d/credentials.tfrc.json", ".cache/huggingface/token"),
    *(".password-store", ".local/share/keyrings", "Library/Keychains"),
    *(".mozilla", ".config/google-chrome", ".config/chromium"),
    *(_MACOS_BROWSERS if sys.platform == "darwin" else _LINUX_BROWSERS),
    *(".claude/.credentials.json", ".codex/auth.json", ".deepagents/.env", ".config/forkback"),
)
"""What is hidden under home unless it is named as read-only or read-write."""
LIMITS = ("memory", "processes", "disk")


class Access(IntEnum):
    hidden = 0
    read_only = 1
    read_write = 2

    @property
    def word(self) -> str:
        return self.name.replace("_", "-")


class Permissions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What is left out stays as it was. For a path, the longest rule that holds it wins.

    Paths may start with `~`, or be relative to the workspace. Sizes are bytes, or like "2G".
    """

    read_write: Sequence[str] = ()
    read_only: Sequence[str] = ()
    hidden: Sequence[str] = ()
    network: str | Sequence[str] | None = None
    """"public" (the default), "none", or a list of hosts, in which "public" may stand too."""
    env: Sequence[str] | None = None
    """The host's variables to pass in, besides those that cannot be secrets."""
    memory: int | str | None = None
    processes: int | None = None
    disk: int | str | None = None
    allow_unenforced: bool = False
    """Go on, with a notice, where the driver cannot enforce one of these."""

    def __post_init__(self) -> None:
        for name in Access.__members__:
            if (paths := getattr(self, name)) != ():
                force_setattr(self, name, _texts(name, paths))
        if self.network is not None:
            force_setattr(self, "network", _checked_hosts(self.network))
        if self.env is not None:
            force_setattr(self, "env", _checked_names(self.env))
        for name in LIMITS:
            if (given := getattr(self, name)) is not None:
                force_setattr(self, name, _checked_limit(name, given))

    @property
    def hosts(self) -> tuple[str, ...]:
        """The network's rules, as `trace.hosts` reads them. With none, there is no network."""
        return ("public",) if self.network is None else tuple(self.network)

    @property
    def paths(self) -> tuple[str, ...]:
        """The paths that have a stated rule."""
        return (*self.read_write, *self.read_only, *self.hidden)

    def limit(self, name: str) -> int | None:
        limit: int | None = getattr(self, name)
        return limit

    def rules(self, *, defaults: bool = True) -> dict[str, Access]:
        """The access to each path that has a rule, outer ones first."""
        rules = {}
        if defaults:
            paths = (os.path.expanduser(f"~/{name}") for name in CREDENTIALS)
            rules = dict.fromkeys(map(os.path.realpath, paths), Access.hidden)
        for access in reversed(Access):
            rules |= dict.fromkeys(getattr(self, access.name), access)
        return dict(sorted(rules.items()))

    def access(self, path: str) -> Access:
        """The access to a path, which must be absolute and hold no symlinks."""
        return _access(self.rules(), path)

    def resolved(
        self, workspace: str, real: Callable[[str], str] = os.path.realpath
    ) -> "Permissions":
        """Make the paths absolute and free of symlinks, which is how they are stored."""

        def resolve(path: str) -> str:
            return real(os.path.join(workspace, os.path.expanduser(path)))

        paths = {each.name: [*map(resolve, getattr(self, each.name))] for each in Access}
        return replace(self, **paths)

    def narrowed(self, wanted: "Permissions") -> "Permissions":
        """Add resolved permissions to these. It is an error if they ask for more than these do."""
        for path, access in wanted.rules(defaults=False).items():
            if access > (present := self.access(path)):
                raise _widening(f"{path} is {present.word}", f"--{access.word}", path)
        for host in wanted.network or ():
            if not _common_hosts(self.hosts, [host]):
                raise _widening(f"the network does not include {host}", "--network", host)
        for name in set(wanted.env or ()) - set(self.env or ()):
            raise _widening(f"the variable {name} is not passed in", "--pass-env", name)
        for name in LIMITS:
            if (limit := self.limit(name)) and (wanted.limit(name) or 0) > limit:
                raise _widening(
                    f"{name} is limited to {limit:,}", f"--{name}", str(wanted.limit(name))
                )
        return self._meet(wanted, wanted.rules(defaults=False))

    def within(self, other: "Permissions") -> "Permissions":
        """Keep only what `other` allows too. What `other` leaves out counts as its default."""
        if self == other:
            return self
        return self._meet(replace(other, network=other.hosts, env=other.env or ()), other.rules())

    def describe(self) -> str:
        named = [(each.name, " ".join(getattr(self, each.name))) for each in Access]
        if self.network is not None:
            named.append(("network", " ".join(self.network) or "none"))
        named.append(("env", " ".join(self.env or ())))
        named += ((name, f"{limit:,}") for name in LIMITS if (limit := self.limit(name)))
        parts = [f"{name.replace('_', '-')} {value}" for name, value in named if value]
        return "; ".join(parts) or "the defaults"

    def _meet(self, other: "Permissions", theirs: dict[str, Access]) -> "Permissions":
        """Take the lesser of each permission that `other` states, and keep the rest."""
        ours = self.rules()
        stated = _stated(
            {path: min(_access(ours, path), _access(theirs, path)) for path in {*ours, *theirs}}
        )
        met = replace(
            self, **stated, allow_unenforced=self.allow_unenforced or other.allow_unenforced
        )
        if other.network is not None:
            hosts = _common_hosts(self.hosts, other.hosts) + _common_hosts(other.hosts, self.hosts)
            met = replace(met, network=None if set(hosts) == {"public"} else _fewest(hosts))
        if other.env is not None:
            met = replace(met, env=[name for name in self.env or () if name in other.env] or None)
        limits = {name: filter(None, (self.limit(name), other.limit(name))) for name in LIMITS}
        return replace(met, **{name: min(both, default=None) for name, both in limits.items()})


def widened(held: Permissions, wanted: Permissions) -> Permissions:
    """Add resolved permissions to those that are held. A rule for an inner path stays."""
    if wanted.hidden or wanted.network == ():
        raise UsageError(
            "--hide and --network none take a permission away, and this only adds. Give them "
            "to `forkback exec`, `run` or `fork`."
        )
    rules = held.rules()
    for path, access in wanted.rules(defaults=False).items():
        rules[path] = max(access, _access(rules, path))
    hosts = [*held.hosts, *(wanted.network or ())]
    hosts = [host for host in hosts if host.removeprefix("public/") not in {*hosts} - {host}]
    wider = replace(
        held,
        **_stated(rules),
        network=None if set(hosts) == {"public"} else hosts,
        env=[*(held.env or ()), *(wanted.env or ())] or None,
        allow_unenforced=held.allow_unenforced or wanted.allow_unenforced,
    )
    limits = {name: limit for name in LIMITS if (limit := held.limit(name))}
    return replace(wider, **{name: max(limits[name], wanted.limit(name) or 0) for name in limits})


def how_to_allow(*flags: str) -> str:
    """The sentence that ends a refusal. A model reads it too, so it says whose command this is."""
    command = f"forkback allow -b BRANCH {shlex.join(flags)}"
    return f"The user can allow it with `{command}`, or with /allow in the chat."


def governing_path(rules: dict[str, Access], path: str) -> str:
    """The longest path with a rule that holds an absolute path, or else the root."""
    while path not in rules and path != "/":
        path = os.path.dirname(path).replace("//", "/") or "/"
    return path


def _access(rules: dict[str, Access], path: str) -> Access:
    return rules.get(governing_path(rules, path), Access.read_write)


def _stated(rules: dict[str, Access]) -> dict[str, list[str]]:
    """The paths to state under each kind of access, without those that the others imply."""
    implied = Permissions().rules()
    stated: dict[str, list[str]] = {each.name: [] for each in Access}
    for path, access in sorted(rules.items()):
        if access != _access(implied, path):
            implied[path] = access
            stated[access.name].append(path)
    return stated


def _common_hosts(present: Sequence[str], wanted: Sequence[str]) -> list[str]:
    from forkback.trace.hosts import narrow  # Most commands never need this slow import.

    return [rule for each in wanted if (rule := narrow(present, each))]


def _fewest(hosts: list[str]) -> list[str]:
    return [each for each in hosts if f"public/{each}" not in hosts]


def _texts(name: str, given: object) -> tuple[str, ...]:
    items = [given] if isinstance(given, str | os.PathLike) else given
    if isinstance(items, list | tuple | set | frozenset):
        texts = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in items]
        if all(isinstance(each, str) and each and each.isprintable() for each in texts):
            return tuple(dict.fromkeys(texts))
    raise UsageError(f"{name} takes a list of printable texts, none empty, not {given!r:.80}.")


def _checked_hosts(given: object) -> tuple[str, ...]:
    from forkback.trace.hosts import parse

    hosts = _texts("network", given)
    if hosts == ("none",):
        return ()
    for host in hosts:
        parse(host)
    return hosts


def _checked_names(given: object) -> tuple[str, ...]:
    names = _texts("env", given)
    for name in names:
        if not (name.isascii() and name.isidentifier()):
            raise UsageError("env takes the names of variables: letters, digits and '_', no '='.")
    return names


def _checked_limit(name: str, given: object) -> int:
    limit = quantity(given, 1 if name == "processes" else 1024) if isinstance(given, str) else given
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not 1 <= limit < 1 << 62:
        example = "200" if name == "processes" else '"2G"'
        raise UsageError(f"{name} is a number above zero, such as {example}, not {given!r:.40}.")
    return int(limit)


def _widening(fact: str, *flags: str) -> UsageError:
    remedy = how_to_allow(*flags)
    return UsageError(f"Permissions can only be narrowed this way, and here {fact}. {remedy}")

"""Which of the host's environment variables a command gets: those that cannot be secrets."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache

WITHHELD = "FORKBACK_WITHHELD"
"""This variable names those that hold a wrapped agent's keys. No snapshot may have their values."""

_ALLOWED = re.compile(
    r"""
    PATH | HOME | USER | LOGNAME | SHELL | TERM | COLORTERM | NO_COLOR | CI | TZ | LANG | LANGUAGE
    | TMPDIR | EDITOR | VISUAL | MANPATH | CC | CXX | CPATH | VIRTUAL_ENV | DEBIAN_FRONTEND
    | SDKROOT | DEVELOPER_DIR | TOOLCHAINS | MACOSX_DEPLOYMENT_TARGET | ARCHFLAGS
    | (C|CXX|CPP|LD|MAKE|RUST)FLAGS | (LD_)?LIBRARY_PATH | CLASSPATH
    | GO(PATH|ROOT|BIN|FLAGS|PROXY|CACHE|MODCACHE|TOOLCHAIN) | PYTHON[A-Z]+
    | GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL) | XDG_(DATA|CONFIG|CACHE|STATE)_(HOME|DIRS)
    | (JAVA|GEM|PNPM|VOLTA|DOTNET|MAVEN|M2|GRADLE_USER|ANDROID|BUN|DENO|POETRY|PIPX)
        _(HOME|ROOT|PATH|DIR|INSTALL)
    | \w*(CA_BUNDLE|CA_CERTS|CAINFO|CERT_FILE|CERT_DIR)
    | (LC|PYENV|RBENV|NVM|FNM|ASDF|MISE|SDKMAN|CONDA|MAMBA|NIX|PKG_CONFIG|CMAKE|OPENBLAS|OMP
        |CARGO|RUSTUP|RUST|NODE|COREPACK|PIP|UV|NPM_CONFIG|npm_config)_\w+
    """,
    re.VERBOSE,
)
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH(?!OR_)", re.IGNORECASE)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")


@lru_cache(maxsize=1)
def _harmless_among(variables: tuple[tuple[bytes, bytes], ...]) -> dict[str, str]:
    """Every step asks, and the environment seldom changes between two."""
    decoded = ((os.fsdecode(name), os.fsdecode(value)) for name, value in variables)
    return {
        name: value
        for name, value in decoded
        if _ALLOWED.fullmatch(name)
        and not (_SECRET_NAME.search(name) or _URL_WITH_LOGIN.search(value))
    }


def raw_variables() -> tuple[tuple[bytes, bytes], ...]:
    """This process's environment, as a key for whatever is worked out from it."""
    raw = os.environ._data  # type: ignore[attr-defined]  # noqa: SLF001 (decoding all is slow)
    return tuple(raw.items())


def harmless_variables(named: Iterable[str] = ()) -> dict[str, str]:
    """The variables that cannot be secrets, and the `named` ones, whatever those hold."""
    harmless = dict(_harmless_among(raw_variables()))
    if "/run/" in harmless.get("PATH", ""):
        harmless["PATH"] = ":".join(map(_out_of_run, harmless["PATH"].split(":")))
    return harmless | {name: os.environ[name] for name in named if name in os.environ}


def without_withheld(environment: bytes) -> bytes:
    """A process's variables, as /proc gives them, less those that `WITHHELD` names."""
    if WITHHELD.encode() not in environment:
        return environment
    pairs = [pair.partition(b"=") for pair in environment.split(b"\0")]
    names = b" ".join(value for name, _, value in pairs if name == WITHHELD.encode()).split()
    return b"\0".join(b"".join(pair) for pair in pairs if not (pair[0] in names and pair[2]))


def _out_of_run(folder: str) -> str:
    """Follow the links that fnm makes under /run for each shell, as no sandbox shows them."""
    return os.path.realpath(folder) if folder.startswith(("/run/", "/var/run/")) else folder


def host_proxies() -> dict[str, str]:
    """The proxies that the host itself must use, under the keys `http`, `https` and `no`."""
    names = {key: f"{key}_proxy" for key in ("http", "https", "no")}
    found = {
        key: os.environ.get(name) or os.environ.get(name.upper()) for key, name in names.items()
    }
    return {key: value for key, value in found.items() if value}

"""Making and comparing real directories, with real Git as the judge."""

import os
import subprocess
from pathlib import Path

from forkback.repo.repo import core_of
from forkback.snapshot.files import remove

_NO_USER_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
GIT = "git -c user.name=test -c user.email=test@example.invalid"


def git(directory: Path, *arguments: str, input: bytes = b"") -> bytes:
    command = [*GIT.split(), *arguments]
    env = _NO_USER_SETTINGS | os.environ
    done = subprocess.run(command, cwd=directory, env=env, input=input, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def commit_all(directory: Path) -> None:
    git(directory, "init", "-q")
    git(directory, "add", "-A")
    git(directory, "commit", "-qm", "Work")


def write(root: Path, contents: dict[str, str | bytes]) -> None:
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(content))


def state(root: Path) -> dict[str, tuple[int, bytes | str | None]]:
    """The mode, and the bytes or link target, of everything below a directory."""
    found = {}
    for directory, folders, names in os.walk(root):
        for path in (Path(directory, name) for name in folders + names):
            content = None
            if path.is_symlink():
                content = os.readlink(path)
            elif path.is_file():
                content = path.read_bytes()
            found[str(path.relative_to(root))] = (path.lstat().st_mode, content)
    return found


def sh(branch, line: str) -> str:
    """Run a line that must succeed, and give its output."""
    done = branch.exec(line)
    assert done.exit_code == 0, (done.output, done.notices)
    return done.output


def stored_bytes(repo):
    """All that a store holds, uncompressed: its commits, its objects and its other files."""
    store = core_of(repo).store
    objects = store.database.column("SELECT id FROM objects")
    files = [
        path for path in Path(store.path).rglob("*") if path.is_file() and os.access(path, os.R_OK)
    ]
    return b"".join([*map(store.objects.get, objects), *map(Path.read_bytes, files)])


def remove_home(home: Path) -> None:
    """Remove a FORKBACK_HOME, in which an image's users may own files through subordinate ids."""
    try:
        remove(str(home))
    except PermissionError:
        subprocess.run(["unshare", "--map-auto", "--map-root-user", "rm", "-rf", home], check=True)

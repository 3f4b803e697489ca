"""What to run when `apply` writes a list of dependencies and skips the packages themselves."""

import os
from collections.abc import Iterator, Sequence

from forkback.notices import Notice
from forkback.repo.report import readable
from forkback.snapshot.ignore import is_within
from forkback.snapshot.tree import join

_NODE, _PYTHON = (b"node_modules",), (b".venv", b"venv")
_INSTALLERS = {
    b"pnpm-lock.yaml": (_NODE, "pnpm install"),
    b"yarn.lock": (_NODE, "yarn install"),
    b"bun.lock": (_NODE, "bun install"),
    b"bun.lockb": (_NODE, "bun install"),
    b"package-lock.json": (_NODE, "npm install"),
    b"npm-shrinkwrap.json": (_NODE, "npm install"),
    b"uv.lock": (_PYTHON, "uv sync"),
    b"poetry.lock": (_PYTHON, "poetry install"),
    b"pdm.lock": (_PYTHON, "pdm sync"),
    b"Pipfile.lock": (_PYTHON, "pipenv sync"),
    b"requirements.txt": (_PYTHON, "pip install -r requirements.txt"),
    b"Gemfile.lock": ((b"vendor/bundle",), "bundle install"),
    b"composer.lock": ((b"vendor",), "composer install"),
    b"mix.lock": ((b"deps",), "mix deps.get"),
    b"Podfile.lock": ((b"Pods",), "pod install"),
}
"""For each list, the folders beside it that its packages may go to, and the command to run."""


def installs_needed(written: Sequence[bytes]) -> Iterator[Notice]:
    """Packages that were not written were ignored, lie outside the workspace or never came."""
    for path in written:
        directory, name = os.path.split(path)
        if name not in _INSTALLERS:
            continue
        names, command = _INSTALLERS[name]
        folders = [join(directory, each) for each in names]
        is_packaged = any(part in (*_NODE, *_PYTHON, b"vendor") for part in directory.split(b"/"))
        if is_packaged or any(is_within(each, folder) for each in written for folder in folders):
            continue
        where = f" in {readable(directory)}" if directory else ""
        text = f"{readable(path)} changed, and your packages did not. Run `{command}`{where}."
        yield Notice("install-needed", text)

"""Builds an image from a Dockerfile, with the user's own builder."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from forkback.errors import ForkbackError, UsageError

_BUILDERS = ("buildah", "podman", "docker")


@contextmanager
def built(dockerfile: str) -> Iterator[str]:
    """Build with the file's folder as the context, and yield a reference to the result."""
    if os.path.isdir(path := os.path.abspath(dockerfile)):
        path = os.path.join(path, "Dockerfile")
    if not os.path.isfile(path):
        raise UsageError(f"There is no file {path}. Name a Dockerfile, or the folder that has one.")
    if not (builder := next(filter(shutil.which, _BUILDERS), None)):
        raise ForkbackError("A Dockerfile needs buildah, Podman or Docker. Install one of them.")
    with TemporaryDirectory(prefix="forkback-build-") as scratch:
        id_file, archive = f"{scratch}/id", f"{scratch}/image.tar"
        # Unlike the other two, buildah keeps no cache of steps unless it is asked to.
        cached = ["--layers"] if builder == "buildah" else []
        _run(builder, "build", *cached, "--iidfile", id_file, "-f", path, os.path.dirname(path))
        with open(id_file, encoding="ascii") as file:
            image_id = file.read().strip().removeprefix("sha256:")
        if builder == "buildah":
            _run(builder, "push", "--quiet", image_id, f"docker-archive:{archive}")
        else:
            _run(builder, "save", "--output", archive, image_id)
        yield f"docker-archive:{archive}"


def _run(*arguments: str) -> None:
    """Its output goes to stderr, as stdout belongs to the command or to a protocol."""
    if status := subprocess.run(arguments, stdin=subprocess.DEVNULL, stdout=2).returncode:
        raise ForkbackError(f"`{' '.join(arguments[:2])}` failed with status {status}; see above.")

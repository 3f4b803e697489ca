"""Builds or fetches the image that the flags name, where the user can watch."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from forkback.errors import ForkbackError, UsageError
from forkback.repo.images import require_images
from forkback.repo.repo import Repo, core_of

_BUILDERS = ("buildah", "podman", "docker")


def prepare(repo: Repo, image: str | None, dockerfile: str | None) -> str | None:
    """Unpack the image, and return a reference under which `Repo.branch` finds it at once."""
    if image is not None and dockerfile is not None:
        raise UsageError("Give either --image or --dockerfile, not both.")
    if image is None and dockerfile is None:
        return None
    require_images(core_of(repo))
    if dockerfile is not None:
        with built(dockerfile) as archive:
            return _unpack(repo, archive)
    _unpack(repo, image or "")
    return image


@contextmanager
def built(dockerfile: str) -> Iterator[str]:
    """Build with the file's folder as the context, and yield a reference to the result."""
    if os.path.isdir(path := os.path.abspath(dockerfile)):
        path = os.path.join(path, "Dockerfile")
    if not os.path.isfile(path):
        raise UsageError(f"There is no file {path}. Name a Dockerfile, or the folder that has one.")
    if not (builder := next(filter(shutil.which, _BUILDERS), None)):
        raise ForkbackError("--dockerfile needs buildah, Podman or Docker. Install one of them.")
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


def _unpack(repo: Repo, reference: str) -> str:
    """Return the image's digest. A terminal gets a progress bar for each stage that has work."""
    from forkback.sandbox.linux.images.cache import ImageCache
    from forkback.sandbox.linux.images.loading import load

    cache = ImageCache(core_of(repo).store)
    if not sys.stderr.isatty():
        return load(cache, reference).image.digest
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TaskID

    columns = ("{task.description}", BarColumn(), DownloadColumn())
    bars = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    stages: dict[str, TaskID] = {}

    def show(stage: str, done: int, total: int) -> None:
        if stage not in stages:
            bars.start()
            stages[stage] = bars.add_task(f"{stage} the image", total=total)
        bars.update(stages[stage], completed=done)

    try:
        return load(cache, reference, show).image.digest
    finally:
        if stages:
            bars.stop()

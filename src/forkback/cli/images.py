"""Builds or fetches the image that the flags name, where the user can watch."""

import sys

from forkback.errors import UsageError
from forkback.repo.building import built
from forkback.repo.images import require_images
from forkback.repo.repo import Repo, core_of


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

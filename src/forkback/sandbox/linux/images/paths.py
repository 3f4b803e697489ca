"""The paths that permissions name, on a branch whose root is an image."""

import os
from typing import NamedTuple

from forkback.sandbox.linux.images.image import Image
from forkback.sandbox.pathnames import ancestors, within


class RulePaths(NamedTuple):
    """A rule names the workdir by the user's directory, and all else as the image does."""

    image: Image
    workdir: str
    directory: str

    def inside(self, path: str) -> str:
        """Where a command finds the path of a rule."""
        return _moved(path, self.directory, self.workdir)

    def real(self, path: str) -> str:
        """The one spelling of an absolute path, in which the image's symlinks are followed."""
        on_host = os.path.realpath(path)
        if on_host in ancestors(self.directory):
            return on_host
        if within(on_host, self.directory):
            path = self.inside(on_host)
        return _moved(self.image.resolve(path), self.workdir, self.directory)

    def exists(self, path: str) -> bool:
        return within(self.workdir, path) or bool(self.image.find(self.inside(path)))


def _moved(path: str, old: str, new: str) -> str:
    return os.path.normpath(new + path.removeprefix(old)) if within(path, old) else path

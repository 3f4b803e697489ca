"""The mounts of a sandbox whose root is an image. It shows nothing of the host."""

from collections.abc import Collection, Mapping

from forkback.notices import Notice, Notices
from forkback.sandbox.linux import subordinate
from forkback.sandbox.linux.images import owned
from forkback.sandbox.linux.images.cache import ImageCache
from forkback.sandbox.linux.images.paths import RulePaths
from forkback.sandbox.linux.images.tools import Tools, programs_in
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.linux.mounts import plan
from forkback.sandbox.linux.mounts.layout import Confinement
from forkback.sandbox.pathnames import ancestors
from forkback.snapshot import owners
from forkback.snapshot.snapshot import BaseImage
from forkback.trace.permissions import Permissions


class ImageLayout:
    """It takes the place of the host's `Layout`."""

    def __init__(
        self, cache: ImageCache, base: BaseImage, host_workspace: str, tools: Tools
    ) -> None:
        self._cache = cache
        self._version = cache.version(base.digest)
        self.image = cache.require(base)
        self._paths = RulePaths(self.image, base.workdir, host_workspace)
        self.programs = programs_in(self.image, tools)
        self.workspace = base.workdir
        self.mount_points = ("/", "/dev/shm")

    @property
    def is_current(self) -> bool:
        return self._cache.version(self.image.digest) == self._version

    def notices(self, left_out: Mapping[str, str]) -> Notices:
        if IS_ROOT or owners.are_real() or not subordinate.first_ids():
            return ()
        text = (
            "Your subordinate ids could not be used, so the image has only one real user. If you "
            "got them just now, run `forkback stop`. Otherwise check that `newuidmap` works here."
        )
        return (Notice("one-user", text),)

    def confinement(self, permissions: Permissions) -> Confinement:
        """A rule for the user's directory, or for a path in it, holds for the workdir."""
        binds = {}
        for path, access in permissions.rules(defaults=False).items():
            if path in ancestors(self._paths.directory):
                binds[self.workspace] = access.name
            binds[self._paths.inside(path)] = access.name
        return Confinement((), binds)

    def exposed_sockets(self) -> set[str]:
        return set()

    def plan_mounts(
        self, overlays: Mapping[str, tuple[list[str], str]], whiteouts: Collection[str]
    ) -> list[plan.Mount]:
        layers, upper = overlays["/"]
        if owners.are_real():
            layers = [*layers, owned.provide(self.image, self.workspace)]
        return [
            plan.ImageRoot("/", self.image.layers, layers, upper, self.workspace),
            plan.Devices("/dev", ("/dev/shm",)),
            plan.Overlay("/dev/shm", "nothing", *overlays["/dev/shm"], [], ""),
            plan.Proc("/proc"),
        ]

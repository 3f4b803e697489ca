"""What operations need for a branch whose root is a container image.

The code for images works only on Linux, so it is imported where it is needed.
"""

import os
from collections.abc import Collection

from forkback.errors import ForkbackError, UsageError
from forkback.notices import Notice, Notices
from forkback.repo.core import Core
from forkback.snapshot.snapshot import BaseImage, Snapshot
from forkback.snapshot.store import Store

_ONE_ID = (
    "The image has only one real user here. Programs are shown the owners and users that they set, "
    "so apt-get, chown and su work. But no user is kept from another's files, a new file "
    "seems to belong to whoever looks at it, and a statically linked program sees only root."
)
_NO_COMPILER = (
    "The image has only one user here, so commands run as its root, and chown, su and many "
    "installs fail. With a C compiler (cc), Forkback makes them work."
)
_FOR_REAL_USERS = "Real users need `newuidmap`, and 65,536 ids in /etc/subuid and /etc/subgid."


def require_images(core: Core) -> None:
    if not core.driver:
        raise UsageError("A branch in memory cannot start from an image. Use Repo.open(path).")
    if not core.driver.capabilities.images:
        raise UsageError(
            f"The {core.driver.name} driver cannot run a container image; only the linux driver "
            "can. On Linux, `forkback doctor` says what that one lacks."
        )


def base_image(core: Core, reference: str, workdir: str | None) -> tuple[BaseImage, Notices]:
    """Fetch an image if need be, and check that commands can run in it."""
    require_images(core)
    if not isinstance(reference, str):
        raise UsageError(f"image takes a reference such as 'debian:12', not {reference!r:.80}.")
    from forkback.sandbox.linux import subordinate
    from forkback.sandbox.linux.images import cache, loading, tools
    from forkback.sandbox.linux.images.workdir import choose_workdir, describe_missing
    from forkback.sandbox.linux.kernel import IS_ROOT

    image, pinned = loading.load(cache.ImageCache(core.store), reference)
    built = tools.build_tools(core.store, has_users=IS_ROOT or bool(subordinate.first_ids()))
    tools.programs_in(image, built)
    text = _ONE_ID if built.library else _NO_COMPILER
    notices: Notices = () if built.has_users else (Notice("one-user", f"{text} {_FOR_REAL_USERS}"),)
    path = choose_workdir(image, workdir)
    if workdir is not None and not image.find(path):
        notices += (Notice("workdir-missing", describe_missing(image, path)),)
    return BaseImage(image.digest, pinned, path), notices


def check_same_image(core: Core, name: str, reference: str, workdir: str | None) -> None:
    """An existing branch may be given its own image again, which fetches it if it is missing."""
    present = core.snapshot(core.head(name)).base_image
    if present:
        wanted, _ = base_image(core, reference, workdir or present.workdir)
        if _place(wanted) == _place(present):
            return
        if wanted.digest != present.digest and claim(core.store, present):
            raise UsageError(
                f"{name} exists already, and needs the image {present.digest}, from "
                f"{present.reference[:200]!r}. The one that you named has the digest "
                f"{wanted.digest}. A copy has another digest if it was compressed or saved anew."
            )
    raise UsageError(
        f"{name} exists already, and starts from {_describe(present)}. "
        "Name a new branch for this image, or leave the image out."
    )


def check_mergeable(ours: Snapshot, theirs: Snapshot) -> None:
    if _place(ours.base_image) != _place(theirs.base_image):
        raise UsageError(
            f"A branch from {_describe(theirs.base_image)} cannot be merged into one from "
            f"{_describe(ours.base_image)}. Give its `forkback diff` to `git apply` instead."
        )


def locate(store: Store, base: BaseImage, path: bytes) -> bytes | None:
    """Where one of an image's files lies on the host."""
    from forkback.sandbox.linux.images.cache import ImageCache

    found = ImageCache(store).require(base).find(os.fsdecode(path))
    return os.fsencode(found[0]) if found else None


def keep(store: Store, base: BaseImage) -> None:
    """Claim an image under the store's pin, as a `gc` before that may have given it up."""
    if missing := claim(store, base):
        raise ForkbackError(missing[0])


def claim(store: Store, base: BaseImage) -> Notices:
    """Keep an image from other stores' `gc`, and say if it is missing."""
    if not os.path.exists("/proc/self/uid_map"):
        return (Notice("image-missing", f"The image {base.reference[:200]!r} needs Linux."),)
    from forkback.sandbox.linux.images.cache import ImageCache, how_to_get

    cache = ImageCache(store)
    with cache.locks.pinned():
        cache.claim(base.digest)
    return () if cache.get(base.digest) else (Notice("image-missing", how_to_get(base)),)


def free_images(store: Store, needed: Collection[str]) -> int:
    """Remove the images that no store needs, and return the bytes freed."""
    if not os.path.exists(f"{os.path.dirname(store.stores)}/images"):
        return 0
    from forkback.sandbox.linux.images.cache import ImageCache

    return ImageCache(store).free(needed)


def _place(base: BaseImage | None) -> tuple[str, str] | None:
    return (base.digest, base.workdir) if base else None


def _describe(base: BaseImage | None) -> str:
    if not base:
        return "the host"
    digest = "" if base.digest in base.reference else f" ({base.digest[:19]})"
    return f"{base.reference}{digest} in {base.workdir}"

"""What Forkback brings into an image, in place of the host's programs and libraries."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from forkback.errors import UsageError
from forkback.sandbox.daemon.restart import with_setpriv
from forkback.sandbox.linux.images.image import Image
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.linux.mounts import rename
from forkback.sandbox.linux.processes.programs import LAUNCH, Programs
from forkback.sandbox.preload import compile_library, compile_program
from forkback.snapshot.snapshot import User
from forkback.snapshot.store import Store

IMAGE_LIBRARY = "image.so"
_HERE = Path(__file__).parent
# With no C library named, each function is taken from whichever one the image has.
_ANY_LIBC = ("-O", "-nostdlib", "-fno-stack-protector", "-U_FORTIFY_SOURCE")
_SEARCHED = ("/usr/bin", "/bin", "/usr/sbin", "/sbin")


class Tools(NamedTuple):
    """The first two are None if there is no C compiler."""

    launch: bytes | None
    library: bytes | None
    """It renames directories, and with one id it shows other users. Root needs neither."""
    has_users: bool
    """Whether the image's users are real."""


def build_launcher(store: Store) -> bytes | None:
    return compile_program(store, _HERE / "launch.c", *_ANY_LIBC, "-static", "-fno-builtin")


def build_tools(store: Store, *, has_users: bool) -> Tools:
    launch = build_launcher(store)
    if IS_ROOT:
        return Tools(launch, None, has_users)
    sources = [Path(rename.__file__).with_suffix(".c")]
    if not has_users:
        sources.append(_HERE / "one_id.c")
    return Tools(launch, compile_library(store, sources, *_ANY_LIBC), has_users)


def programs_in(image: Image, tools: Tools) -> Programs:
    """Without the launcher, the image's own programs stand in for it as far as they can."""
    if not image.find("/bin/sh"):
        raise UsageError("The image has no /bin/sh, which commands need. Add one, such as BusyBox.")
    shell = b"/bin/bash" if image.find("/bin/bash") else b"/bin/sh"
    if tools.launch:
        session, background = (LAUNCH, b"session"), (LAUNCH, b"background")
        become = partial(_with_launch, b"user" if tools.has_users else b"pretend")
        return Programs(shell, session, background, (LAUNCH, b"terminal"), become)
    if not _find_program(image, "setsid"):
        raise UsageError("The image has no setsid. Add it, or install a C compiler (cc) here.")
    # BusyBox's setpriv, which is a link, cannot change the user.
    has_setpriv = tools.has_users and _find_program(image, "setpriv").endswith("/setpriv")
    # BusyBox's setsid has no -f. Every setsid forks if it leads its group, as the second one does.
    return Programs(
        shell, (b"setsid",), (b"setsid", b"setsid"), (), with_setpriv if has_setpriv else None
    )


def _with_launch(mode: bytes, user: User) -> list[bytes]:
    return [LAUNCH, mode, *(b"%d" % each for each in (user.uid, user.gid, *user.groups)), b"--"]


def _find_program(image: Image, name: str) -> str:
    return next((path for folder in _SEARCHED for path in image.find(f"{folder}/{name}")), "")

"""What Forkback brings into an image, in place of the host's programs and libraries."""

from pathlib import Path
from typing import NamedTuple

from forkback.errors import UsageError
from forkback.sandbox.linux.images.image import Image
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.linux.mounts import rename
from forkback.sandbox.linux.processes.programs import LAUNCH, Programs
from forkback.sandbox.preload import compile_library, compile_program
from forkback.snapshot.store import Store

ONE_ID = "one-id.so"
_HERE = Path(__file__).parent
# With no C library named, each function is taken from whichever one the image has.
_ANY_LIBC = ("-O", "-nostdlib", "-fno-stack-protector", "-U_FORTIFY_SOURCE")
_SEARCHED = ("/usr/bin", "/bin", "/usr/sbin", "/sbin")


class Tools(NamedTuple):
    """Each is None if there is no C compiler."""

    launch: bytes | None
    one_id: bytes | None
    """It also holds the library for renaming directories. Root needs neither."""


def build_tools(store: Store) -> Tools:
    launch = compile_program(store, _HERE / "launch.c", *_ANY_LIBC, "-static", "-fno-builtin")
    sources = [_HERE / "one_id.c", Path(rename.__file__).with_suffix(".c")]
    return Tools(launch, None if IS_ROOT else compile_library(store, sources, *_ANY_LIBC))


def programs_in(image: Image, tools: Tools) -> Programs:
    if not image.find("/bin/sh"):
        raise UsageError("The image has no /bin/sh, which commands need. Add one, such as BusyBox.")
    shell = b"/bin/bash" if image.find("/bin/bash") else b"/bin/sh"
    if tools.launch:
        session, background = (LAUNCH, b"session"), (LAUNCH, b"background")
        return Programs(shell, session, background, (LAUNCH, b"terminal"), has_launch=True)
    if not any(image.find(f"{folder}/setsid") for folder in _SEARCHED):
        raise UsageError("The image has no setsid. Add it, or install a C compiler (cc) here.")
    # BusyBox's setsid has no -f. Every setsid forks if it leads its group, as the second one does.
    return Programs(shell, (b"setsid",), (b"setsid", b"setsid"), terminal=())

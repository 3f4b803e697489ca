"""The programs through which a sandbox starts its jobs: the host's, or those for an image."""

import os
from typing import NamedTuple

from forkback.errors import UsageError
from forkback.sandbox.daemon.jobs import IMAGE_TERMINAL, SHELL, TERMINAL
from forkback.sandbox.daemon.restart import with_setpriv
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.snapshot.snapshot import User

LAUNCH = IMAGE_TERMINAL[0]
_SETSID = b"/usr/bin/setsid" if os.path.exists("/usr/bin/setsid") else b"setsid"

Words = tuple[bytes, ...]


class Programs(NamedTuple):
    """The three in the middle are the words to put before a program's arguments."""

    shell: bytes
    session: Words
    background: Words
    terminal: Words
    has_launch: bool = False

    def as_user(self, user: User) -> list[bytes]:
        """The words that run a program, given by its absolute path, as another user."""
        if self.has_launch:
            ids = (b"%d" % each for each in (user.uid, user.gid, *user.groups))
            return [LAUNCH, b"user" if IS_ROOT else b"pretend", *ids, b"--"]
        if self is not ON_HOST:
            raise UsageError("Changing the user in an image needs a C compiler. Install cc.")
        return with_setpriv(user)


ON_HOST = Programs(SHELL, (_SETSID,), (_SETSID, b"-f"), TERMINAL)

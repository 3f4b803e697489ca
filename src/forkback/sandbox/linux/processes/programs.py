"""The programs through which a sandbox starts its jobs: the host's, or those for an image."""

import os
from collections.abc import Callable
from typing import NamedTuple

from forkback.errors import UsageError
from forkback.sandbox.daemon.jobs import IMAGE_TERMINAL, SHELL, TERMINAL
from forkback.sandbox.daemon.restart import with_setpriv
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
    become: Callable[[User], list[bytes]] | None

    def as_user(self, user: User) -> list[bytes]:
        """The words that run a program, given by its absolute path, as another user."""
        if not self.become:
            raise UsageError("Changing the user in this image needs a C compiler. Install cc.")
        return self.become(user)


ON_HOST = Programs(SHELL, (_SETSID,), (_SETSID, b"-f"), TERMINAL, with_setpriv)
ON_HOST_WITH_LAUNCHER = ON_HOST._replace(session=(LAUNCH, b"session"))
"""The launcher is static, so it starts in a third of the time that `setsid` takes."""

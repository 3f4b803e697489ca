"""Gets the Linux driver its user namespace on Ubuntu, where only an AppArmor profile grants one.

AppArmor picks a profile by the path of the program. A profile for Python would cover every script
of every user, so ours is for a launcher that only its owner can run, and Python inherits it.
"""

import os
import re
import sys

from forkback.store.location import forkback_home

_PROFILE = """\
abi <abi/4.0>,

profile {name} "{launcher}" flags=(unconfined) {{
  userns,
}}
"""


def python_command() -> list[str]:
    """How to start a Python that is to make namespaces."""
    launcher = _launcher()
    return [launcher, sys.executable] if os.path.exists(launcher) else [sys.executable]


def write_profile() -> str:
    """Write the launcher and its profile, and give the profile's path. Only root can load it."""
    launcher, name = _launcher(), f"forkback-{os.geteuid()}"
    os.makedirs(folder := os.path.dirname(launcher), 0o700, exist_ok=True)
    with open(launcher, "w") as file:
        file.write('#!/bin/sh\nexec "$@"\n')
    os.chmod(launcher, 0o700)
    pattern = re.sub(r'[][{}*?^"\\]', r"\\\g<0>", os.path.realpath(launcher))
    with open(f"{folder}/{name}", "wb") as profile:
        profile.write(os.fsencode(_PROFILE.format(name=name, launcher=pattern)))
    return profile.name


def _launcher() -> str:
    return f"{forkback_home()}/apparmor/launcher"

"""The commands with which root gives a machine what the Linux driver lacks."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from forkback.sandbox import apparmor

_NAMESPACE_SWITCHES = {"kernel.unprivileged_userns_clone": 1, "user.max_user_namespaces": 65536}
"""The kernel settings that forbid user namespaces when they are 0, each with a value that works."""
_CRIU = {
    "ubuntu": ("sudo add-apt-repository -y ppa:criu/ppa", "sudo apt-get install -y criu"),
    "fedora": ("sudo dnf install -y criu",),
    "arch": ("sudo pacman -S --needed criu",),
    "suse": ("sudo zypper install -y criu",),
}
_COMPILER = {
    "debian": ("sudo apt-get install -y gcc libc6-dev",),
    "fedora": ("sudo dnf install -y gcc",),
    "arch": ("sudo pacman -S --needed gcc",),
    "suse": ("sudo zypper install -y gcc",),
}


class Remedy(NamedTuple):
    reason: str
    commands: Sequence[str]


def for_namespaces(settings: Path) -> list[Remedy]:
    """`settings` is /proc/sys. If AppArmor is in the way, this writes the profile to load."""

    def read(name: str) -> str | None:
        path = settings / name.replace(".", "/")
        return path.read_text().strip() if os.access(path, os.R_OK) else None

    remedies = []
    if read("kernel.apparmor_restrict_unprivileged_userns") == "1":
        profile = apparmor.write_profile()
        installed = f"/etc/apparmor.d/{os.path.basename(profile)}"
        commands = [
            f"sudo install -m 644 {shlex.quote(profile)} {installed}",
            f"sudo apparmor_parser --replace {installed}",
        ]
        remedies.append(Remedy("Have AppArmor let your Forkback make user namespaces.", commands))
    for name, value in _NAMESPACE_SWITCHES.items():
        if read(name) == "0":
            file = f"/etc/sysctl.d/90-{name.partition('.')[2]}.conf"
            commands = [f"echo {name}={value} | sudo tee {file}", f"sudo sysctl --load {file}"]
            remedies.append(Remedy("Allow user namespaces, for all users.", commands))
    return remedies


def for_criu(release: Mapping[str, str]) -> Remedy:
    if commands := _for_distribution(_CRIU, release):
        return Remedy("Install CRIU, which forks a process with its memory.", commands)
    return Remedy("Install CRIU 4.2.1 or later, as https://criu.org/Installation describes.", ())


def for_compiler(release: Mapping[str, str]) -> Remedy:
    reason = "Install a C compiler (cc), for exact restarts and renames of directories."
    return Remedy(reason, _for_distribution(_COMPILER, release))


def _for_distribution(
    commands: Mapping[str, Sequence[str]], release: Mapping[str, str]
) -> Sequence[str]:
    """`release` is /etc/os-release, where a derived distribution names those that it is like."""
    names = f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split()
    return next((commands[name] for name in names if name in commands), ())

"""`forkback setup`: from a pip install to the Linux driver, with CRIU."""

import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import click

from forkback.cli.commands.setup import remedies
from forkback.cli.commands.upkeep import print_checks
from forkback.cli.terminal import notify, safe
from forkback.cli.throwaway import throwaway_repo
from forkback.sandbox.choice import forget_trial
from forkback.sandbox.protocol import Check
from forkback.store.location import forkback_home


@click.command()
def setup() -> None:
    """Prepare this machine for the fast driver, with CRIU.

    It does what needs no root, inside Forkback's own directory, and prints the commands that are
    left for you to run. Its status is 0 once nothing is missing.
    """
    if sys.platform != "linux":
        click.echo("There is nothing to set up: the fast driver needs Linux.")
        return
    release = _os_release()
    forget_trial()
    checks = _try_linux_driver()
    if _problems(checks) & {"sandbox", "processes"} and _unpack_criu(release):
        checks = _try_linux_driver()
    print_checks(checks)
    if not (problems := _problems(checks)):
        click.echo("\nForkback is ready: it uses the fast driver, and forks keep their memory.")
        return
    if needed := _remedies(problems, release):
        click.echo("\nThe rest needs root. Run these commands, and then `forkback setup` again.")
    for remedy in needed:
        click.echo(safe("\n".join((f"\n# {remedy.reason}", *remedy.commands))))
    sys.exit(1)


def _remedies(problems: set[str], release: dict[str, str]) -> list[remedies.Remedy]:
    needed = []
    lacks_criu, lacks_compiler = "processes" in problems, bool(problems & {"renames", "restarts"})
    if "sandbox" in problems:
        needed += remedies.for_namespaces(Path("/proc/sys"))
        # Neither can be tried without a sandbox, so whatever is installed is trusted for now.
        folders = f"{forkback_home()}/criu/bin:{os.environ.get('PATH', '')}:/usr/sbin"
        lacks_criu = not shutil.which(os.environ.get("FORKBACK_CRIU") or "criu", path=folders)
        lacks_compiler = not shutil.which("cc")
    if lacks_criu:
        needed.append(remedies.for_criu(release))
    if lacks_compiler:
        needed.append(remedies.for_compiler(release))
    return needed


def _os_release() -> dict[str, str]:
    with suppress(OSError):
        return platform.freedesktop_os_release()
    return {}


def _try_linux_driver() -> list[Check]:
    with throwaway_repo({}, driver="linux") as repo:
        return [check for check in repo.doctor() if check.name != "driver"]


def _problems(checks: list[Check]) -> set[str]:
    """The names of the checks that did not pass. An odd mount is worth a word, but no remedy."""
    return {check.name for check in checks if check.status != "ok"} - {"mounts"}


def _unpack_criu(release: dict[str, str]) -> bool:
    """Debian's own CRIU is too old, but the one in its unstable suite runs from any folder."""
    folder = f"{forkback_home()}/criu"
    is_settled = os.environ.get("FORKBACK_CRIU") or os.path.exists(f"{folder}/bin/criu")
    if release.get("ID") != "debian" or is_settled:
        return False
    notify([f"Unpacking CRIU from Debian's archive into {folder}."])
    command = ["bash", str(Path(__file__).with_name("get-criu")), folder]
    if status := subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        notify([f"CRIU could not be unpacked (status {status}). Check the network, and try again."])
    return status == 0

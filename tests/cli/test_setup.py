"""`forkback setup`. Its download of CRIU is the script that `make tools` runs too."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from forkback.cli.commands.setup import remedies
from tests.support.programs import needs

FORKBACK = Path(sys.executable).with_name("forkback")
UBUNTU = 'ID=ubuntu\nID_LIKE=debian\nVERSION_ID="24.04"\n'


def test_the_criu_that_it_unpacked_serves_later_forks(cli, forkback_home, monkeypatch):
    (forkback_home / "criu/bin").mkdir(parents=True)
    (forkback_home / "criu/bin/criu").symlink_to(needs("criu"))
    monkeypatch.delenv("FORKBACK_CRIU", raising=False)
    assert "Forkback is ready" in cli("setup").stdout
    assert not list(forkback_home.glob("stores/*"))
    cli("exec", "--", "sh", "-c", "sleep 600 &")
    assert "restored with their memory" in cli("fork", "--strict", "main", "other").stderr


def test_it_prints_the_commands_that_need_root(tmp_path):
    """The limit and the release that this changes are those of the test's own namespaces."""
    (release := tmp_path / "os-release").write_text(UBUNTU)
    script = f"""
        mount --bind {release} /etc/os-release && echo 0 > /proc/sys/user/max_user_namespaces &&
        FORKBACK_CRIU=/missing {FORKBACK} setup"""
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    said, _, commands = done.stdout.partition("`forkback setup` again.\n")
    assert said.startswith("failed   sandbox: Cannot start a sandbox (making namespaces")
    assert [line for line in commands.splitlines() if line and line[0] != "#"] == [
        "echo user.max_user_namespaces=65536 | sudo tee /etc/sysctl.d/90-max_user_namespaces.conf",
        "sudo sysctl --load /etc/sysctl.d/90-max_user_namespaces.conf",
        "sudo add-apt-repository -y ppa:criu/ppa",
        "sudo apt-get install -y criu",
    ]


def test_the_apparmor_profile_names_the_launcher_that_starts_the_sandboxes(
    cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("FORKBACK_HOME", str(home := tmp_path / "my [data]"))
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    [remedy] = remedies.for_namespaces(tmp_path)
    *_, profile, installed = shlex.split(remedy.commands[0])
    assert remedy.commands[1] == f"sudo apparmor_parser --replace {installed}"
    assert rf'"{tmp_path}/my \[data\]/apparmor/launcher" flags=' in Path(profile).read_text()

    launcher = home / "apparmor/launcher"
    assert launcher.stat().st_mode & 0o777 == 0o700
    launcher.write_text(launcher.read_text().replace("exec", f"echo >> {tmp_path}/starts; exec"))
    try:
        assert "Says hello" in cli("exec", "--", "cat", "README.md").stdout
    finally:
        cli("stop")
    assert (tmp_path / "starts").read_text() == "\n\n", "the trial, and the daemon"


@pytest.mark.parametrize(
    ("release", "program"),
    [
        ({"ID": "linuxmint", "ID_LIKE": "ubuntu debian"}, "apt-get"),
        ({"ID": "rocky", "ID_LIKE": "rhel centos fedora"}, "dnf"),
        ({"ID": "manjaro", "ID_LIKE": "arch"}, "pacman"),
        ({"ID": "opensuse-tumbleweed", "ID_LIKE": "opensuse suse"}, "zypper"),
    ],
)
def test_a_derived_distribution_gets_its_familys_commands(release, program):
    for remedy in (remedies.for_criu(release), remedies.for_compiler(release)):
        assert remedy.commands[-1].startswith(f"sudo {program} ")


def test_windows_is_pointed_to_wsl():
    def start(name):
        program = f"import os, sys; sys.platform, sys.argv = 'win32', [{name!r}]; import forkback"
        return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    command, library = start(os.path.join("Scripts", "forkback.exe")), start("app.py")
    assert (command.returncode, command.stderr.count("\n")) == (1, 1)
    assert "WSL 2" in command.stderr
    assert library.stderr.endswith(f"ImportError: {command.stderr}")

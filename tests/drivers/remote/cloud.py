"""What stands behind each fake vendor: machines in private namespaces, with disks that copy."""

import os
import subprocess
from pathlib import Path

import psutil

AS_ROOT = ["unshare", "--map-root-user"]
BOOT = """
set -e
for name in usr etc bin sbin lib lib64; do
    if [ -L /$name ]; then [ -L $name ] || ln -s "$(readlink /$name)" $name
    elif [ -d /$name ]; then mkdir -p $name; mount --rbind -o ro /$name $name; fi
done
mkdir -p proc tmp root dev/pts
mount -t proc proc proc
for name in null zero urandom tty; do : > dev/$name; mount --bind /dev/$name dev/$name; done
mount -t devpts -o ptmxmode=666 devpts dev/pts
ln -sf pts/ptmx dev/ptmx
exec chroot . sh -c 'echo ready; read never'
"""
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}


class Refused(Exception):
    """An answer of the vendor's, as an HTTP status."""


class Machine:
    def __init__(self, root: Path, offline: bool, idle_seconds: int):
        self.root, self.offline, self.idle_seconds = root, offline, idle_seconds
        self._holder = subprocess.Popen(
            [*AS_ROOT, "--mount", "--net", "--pid", "--kill-child", "sh", "-c", BOOT],
            cwd=root,
            env=ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self._init = psutil.Process(self._holder.pid).children()[0].pid

    def run(self, argv) -> subprocess.CompletedProcess:
        enter = [
            "nsenter",
            f"-t{self._init}",
            "-U",
            "--preserve-credentials",
            *["-m", "-n", "-p", "-r", "-w"],
        ]
        return subprocess.run([*enter, *argv], env=ENVIRONMENT, input=b"", capture_output=True)

    def file(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    def end(self) -> None:
        self._holder.communicate()


class Cloud:
    def __init__(self, folder: Path):
        self._folder = folder
        self.machines: dict[str, Machine] = {}
        self.disks: dict[str, Path] = {}
        self.started_from: list[str] = []
        self.hooks = {}
        """By the name of a method, a function to call first. It may raise `Refused`."""

    def create(self, disk: str, offline: bool, idle_seconds: int) -> str:
        self._hook("create")
        if disk and disk not in self.disks:
            raise Refused(404)
        root = self._copy(self.disks.get(disk))
        self.machines[name := f"sb-{root.name}"] = Machine(root, offline, idle_seconds)
        self.started_from.append(disk)
        return name

    def machine(self, name: str) -> Machine:
        if name not in self.machines:
            raise Refused(404)
        return self.machines[name]

    def run(self, name: str, argv) -> subprocess.CompletedProcess:
        self._hook("run")
        return self.machine(name).run(argv)

    def snapshot(self, name: str) -> str:
        self._hook("snapshot")
        copy = self._copy(self.machine(name).root)
        self.disks[disk := f"im-{copy.name}"] = copy
        return disk

    def end(self, name: str) -> None:
        self._hook("end")
        self.machine(name).end()
        del self.machines[name]

    def close(self) -> None:
        for machine in self.machines.values():
            machine.end()
        subprocess.run([*AS_ROOT, "rm", "-rf", self._folder], check=True)

    def _hook(self, name: str) -> None:
        self.hooks.get(name, lambda: None)()

    def _copy(self, source: Path | None) -> Path:
        target = self._folder / os.urandom(8).hex()
        if source:
            subprocess.run([*AS_ROOT, "cp", "-a", source, target], check=True)
        else:
            target.mkdir()
        return target

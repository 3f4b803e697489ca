"""Times Docker or Podman, as the first process of private namespaces. Prints JSON.

Usage: containers.py docker|podman|podman-fork UNPACKED SCRATCH WORKSPACE COUNT [FORKS]
       containers.py podman-image UNPACKED SCRATCH ROOT.tar COUNT [FORKS]
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.measure import Stopwatch, Trial, expect, sample
from benchmarks.programs import counter

PODMAN_LIMITS = ("--ulimit", "nofile=1024:1024", "--ulimit", "nproc=4096:4096")


def call(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True).strip()


def install_privately(unpacked: Path, scratch: Path) -> None:
    """Lay the packages over the system in this namespace, and catch what the engines write."""
    for folder in ("usr", "etc", "var/lib"):
        upper, work = scratch / "upper" / folder, scratch / "work" / folder
        for path in (upper, work, unpacked / folder):
            path.mkdir(parents=True, exist_ok=True)
        layers = f"lowerdir={unpacked / folder}:/{folder},upperdir={upper},workdir={work}"
        call("mount", "-t", "overlay", "-o", layers, "overlay", f"/{folder}")
    for folder in ("/run", "/dev/shm"):
        call("mount", "-t", "tmpfs", "tmpfs", folder)
    # CRIU probes the kernel over the loopback.
    call(next(unpacked.glob("**/bin/busybox")), "ip", "link", "set", "lo", "up")
    criu = os.environ.get("FORKBACK_CRIU") or shutil.which("criu")
    if criu and criu != "/usr/sbin/criu":
        Path("/usr/sbin/criu").unlink(missing_ok=True)
        os.symlink(criu, "/usr/sbin/criu")
    os.environ.clear()
    os.environ.update(PATH="/usr/sbin:/usr/bin:/sbin:/bin", HOME=str(scratch))


def make_image(unpacked: Path, scratch: Path, workspace: Path) -> Path:
    """BusyBox and the workspace, which is about the least an engine could be asked to run."""
    root = scratch / "image"
    (root / "usr" / "bin").mkdir(parents=True)
    shutil.copy(next(unpacked.glob("**/bin/busybox")), root / "usr" / "bin")
    for name in ("sh", "sleep", "cat"):
        (root / "usr" / "bin" / name).symlink_to("busybox")
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    with tarfile.open(scratch / "image.tar", "w") as archive:
        archive.add(root, ".")
        archive.add(workspace, "work")
    return scratch / "image.tar"


def time_docker(scratch: Path, image: Path, count: int, forks: int = 1) -> dict[str, list[float]]:
    address = "/run/benchmark.sock"
    docker = ("docker", "-H", f"unix://{address}")
    no_network = "--iptables=false --ip6tables=false --ip-forward=false --ip-masq=false"
    options = f"{no_network} --bridge=none --oom-score-adjust=0 --storage-driver overlay2"
    daemon = ["dockerd", *docker[1:], "--data-root", scratch / "data", *options.split()]
    subprocess.Popen(daemon, stdout=sys.stderr)
    for _ in range(300):
        if subprocess.run([*docker, "info"], capture_output=True).returncode == 0:
            break
        time.sleep(0.1)
    call(*docker, "import", image, "base")
    origin = call(*docker, "run", "-d", "--network", "none", "base", "sleep", "999")

    def post(path: str, **body: object) -> bytes:
        connection = HTTPConnection("docker")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(address)
        headers = {"Content-Type": "application/json"}
        connection.request("POST", path, json.dumps(body) if body else None, headers)
        return connection.getresponse().read()

    def create(path: str, **body: object) -> str:
        return json.loads(post(path, **body))["Id"]

    def by_cli(commit: str) -> tuple[str, str]:
        fork = call(*docker, "run", "-d", "--network", "none", commit, "sleep", "999")
        return fork, call(*docker, "exec", fork, "cat", "/work/step.txt")

    def by_api(commit: str) -> tuple[str, str]:
        fork = create("/containers/create", Image=commit, HostConfig={"NetworkMode": "none"})
        post(f"/containers/{fork}/start")
        job = create(f"/containers/{fork}/exec", Cmd=["cat", "/work/step.txt"], AttachStdout=True)
        # The output comes in a frame with a header of eight bytes.
        return fork, post(f"/exec/{job}/start", Detach=False)[8:].decode()

    def trial_of(commit, run_exec) -> Trial:
        def trial(stopwatch: Stopwatch) -> None:
            text = str(time.time_ns())
            call(*docker, "exec", origin, "sh", "-c", f"printf {text} > /work/step.txt")
            with ThreadPoolExecutor(forks) as threads, stopwatch:
                outputs = dict(threads.map(run_exec, [commit()] * forks))
            expect(list(outputs.values()), [text] * forks)
            call(*docker, "rm", "-f", *outputs)

        return trial

    samples = {
        "cli": sample(trial_of(lambda: call(*docker, "commit", origin), by_cli), count),
        "api": sample(trial_of(lambda: create(f"/commit?container={origin}"), by_api), count),
    }
    call(*docker, "rm", "-f", origin)
    return samples


def podman_command(scratch: Path) -> tuple[object, ...]:
    options = "--storage-driver overlay --cgroup-manager cgroupfs --events-backend none"
    return ("podman", "--root", scratch / "data", "--runtime", "runc", *options.split())


def time_podman_fork(scratch: Path, image: Path, count: int, forks: int = 1) -> list[float]:
    """A fork of files only: `commit`, and then `run` and `exec`, `forks` at once."""
    podman = podman_command(scratch)
    run = (*podman, "run", "-d", "--network", "none", "--pull", "never", *PODMAN_LIMITS)
    call(*podman, "import", "--quiet", image, "localhost/base")
    origin = call(*run, "localhost/base", "sleep", "999")

    def run_exec(commit: str) -> tuple[str, str]:
        fork = call(*run, commit, "sleep", "999")
        return fork, call(*podman, "exec", fork, "cat", "/work/step.txt")

    def trial(stopwatch: Stopwatch) -> None:
        text = str(time.time_ns())
        call(*podman, "exec", origin, "sh", "-c", f"printf {text} > /work/step.txt")
        with ThreadPoolExecutor(forks) as threads, stopwatch:
            commit = call(*podman, "commit", "--quiet", origin)
            outputs = dict(threads.map(run_exec, [commit] * forks))
        expect(list(outputs.values()), [text] * forks)
        call(*podman, "rm", "-f", "--time", 0, *outputs)

    samples = sample(trial, count)
    call(*podman, "rm", "-f", "--time", 0, origin)
    return samples


def time_podman_image(scratch: Path, root: Path, count: int, forks: int = 1) -> list[float]:
    """`run` and `exec`, `forks` at once, from an image that a task was prepared in beforehand."""
    podman = podman_command(scratch)
    run = (*podman, "run", "--network", "none", "--pull", "never", *PODMAN_LIMITS)
    call(*podman, "import", "--quiet", root, "localhost/base")
    call(*run, "--name", "task", "localhost/base", "sh", "-c", "printf ready > /step.txt")
    call(*podman, "commit", "--quiet", "task", "localhost/task")

    def attempt(_: int) -> tuple[str, str]:
        container = call(*run, "-d", "localhost/task", "sleep", "999")
        return container, call(*podman, "exec", container, "cat", "/step.txt")

    def trial(stopwatch: Stopwatch) -> None:
        with ThreadPoolExecutor(forks) as threads, stopwatch:
            outputs = dict(threads.map(attempt, range(forks)))
        expect(list(outputs.values()), ["ready"] * forks)
        call(*podman, "rm", "-f", "--time", 0, *outputs)

    return sample(trial, count)


def time_podman(scratch: Path, image: Path, count: int) -> list[float]:
    podman = podman_command(scratch)
    # Forkback does not lock the network during a dump, so Podman need not pay for that either.
    os.makedirs("/etc/criu", exist_ok=True)
    Path("/etc/criu/runc.conf").write_text("network-lock skip\n")
    call(*podman, "import", "--quiet", image, "localhost/base")
    shared = {"/usr", sys.base_prefix, os.path.dirname(counter.__file__)}
    # The "host" is this private namespace. With "none", a restore leaves the loopback down.
    server = call(
        *(*podman, "run", "-d", "--network", "host", "--pull", "never"),
        *PODMAN_LIMITS,
        *(f"--volume={folder}:{folder}:ro" for folder in shared),
        *("localhost/base", "sh", "-c", '"$@" && exec sleep 999', "sh"),
        *(os.path.realpath(sys.executable), counter.__file__, 20),
    )
    while not call(*podman, "logs", server):
        expect(call(*podman, "inspect", "--format", "{{.State.Status}}", server), "running")

    def ask() -> int:
        return int(call(*podman, "exec", server, "bash", "-c", counter.ASK))

    def trial(stopwatch: Stopwatch) -> None:
        before = ask()
        with stopwatch:
            call(*podman, "container", "checkpoint", server)
            call(*podman, "container", "restore", server)
        expect(ask(), before + 1)

    samples = sample(trial, count)
    call(*podman, "rm", "-f", "--time", 0, server)
    return samples


if __name__ == "__main__":
    engines = {
        "docker": time_docker,
        "podman": time_podman,
        "podman-fork": time_podman_fork,
        "podman-image": time_podman_image,
    }
    unpacked, scratch, source = map(Path, sys.argv[2:5])
    install_privately(unpacked, scratch)
    image = source if source.is_file() else make_image(unpacked, scratch, source)
    print(json.dumps(engines[sys.argv[1]](scratch, image, *map(int, sys.argv[5:]))))

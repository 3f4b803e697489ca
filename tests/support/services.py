"""A real S3 server and a real Temporal server, on the loopback and with no telemetry."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from forkback.sandbox.daemon.client import shut_down
from forkback.snapshot.files import remove
from tests.support.waiting import wait_until

BUCKET = "traces"


@contextmanager
def reserved_port() -> Iterator[int]:
    """The kernel gives it to no other test, and a server that names it may listen there."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _answers(request: Request) -> bool:
    with suppress(OSError), build_opener(ProxyHandler({})).open(request, timeout=5):
        return True
    return False


def _listens(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def _serving(command: list[str], folder: Path, **variables: str) -> Iterator[None]:
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "TMPDIR": str(folder), **variables}
    with open(folder / "log", "wb") as log:
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        yield
    finally:
        server.kill()
        server.wait()


@contextmanager
def s3_server(weed: str, folder: Path) -> Iterator[dict[str, str]]:
    """Gives the variables that lead to it. It has the bucket `BUCKET`."""
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    reserved = ExitStack()
    ports = {name: reserved.enter_context(reserved_port()) for name in names}
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": os.urandom(8).hex()}
    command = [
        *(weed, "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with reserved, _serving(command, folder, **keys):
        filer = f"http://127.0.0.1:{ports['filer.port']}"
        wait_until(lambda: _answers(Request(f"{filer}/buckets/{BUCKET}/", method="POST")), 60)
        wait_until(lambda: _listens(ports["s3.port"]), 60)
        yield keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}"}
    for port in ports.values():
        for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            leftover.unlink()


@contextmanager
def temporal_server(temporal: str, folder: Path) -> Iterator[str]:
    """Gives its address."""
    command = [temporal, "server", "start-dev", "--headless", "--ip=127.0.0.1"]
    with (
        reserved_port() as port,
        _serving([*command, f"--port={port}"], folder, TEMPORAL_VERSION_CHECK_DISABLED="true"),
    ):
        wait_until(lambda: b"Metrics:" in (folder / "log").read_bytes(), 60)
        yield f"127.0.0.1:{port}"


@contextmanager
def workers(folder: Path, url: str, *arguments: str, count: int) -> Iterator[list["Machine"]]:
    """`forkback worker`s that are ready, each with a directory and a home of its own."""
    machines = [Machine(folder / f"machine{n}", url, *arguments) for n in range(count)]
    try:
        for machine in machines:
            machine.wait_to_say("Waiting for jobs")
        yield machines
    finally:
        for machine in machines:
            machine.switch_off()


class Machine:
    def __init__(self, folder: Path, url: str, *arguments: str) -> None:
        (folder / "work").mkdir(parents=True)
        self._folder = folder
        command = [Path(sys.executable).with_name("forkback"), "worker", "-C.", url, *arguments]
        root = Path(__file__).parents[2]
        env = os.environ | {"FORKBACK_HOME": str(folder / "home"), "PYTHONPATH": str(root)}
        with open(folder / "log", "wb") as log:
            self.process = subprocess.Popen(command, cwd=folder / "work", env=env, stderr=log)

    @property
    def said(self) -> str:
        return (self._folder / "log").read_text()

    def wait_to_say(self, text: str) -> None:
        wait_until(lambda: text in self.said or self.process.poll() is not None, 60)
        assert text in self.said, self.said

    def switch_off(self) -> None:
        self.process.kill()
        self.process.wait()
        for store in self._folder.glob("home/stores/*"):
            shut_down(str(store))
        remove(str(self._folder / "home"))

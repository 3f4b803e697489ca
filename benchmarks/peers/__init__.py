"""Sets up each peer under .cache/peers and runs a measuring program beside it."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_HERE = Path(__file__).parent
_CACHE = ROOT / ".cache" / "peers"

measured_by_root: dict[str, object] = {}
"""Results of the peers that need root, which the plain user's half of a run is compared with."""


class UnavailableError(Exception):
    """This machine cannot run a benchmark, for the reason given."""


def measure(*command: object):
    """Run a program from the checkout's root and read the JSON on its last line of output."""
    done = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{done.args} failed:\n{done.stdout}{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


@cache
def python(peer: str) -> Path:
    """The interpreter of a venv with the packages in PEER.txt, which pip compiles to bytecode."""
    venv, wanted = _CACHE / peer, _HERE / f"{peer}.txt"
    installed = venv / wanted.name
    if not installed.exists() or installed.read_text() != wanted.read_text():
        _set_up(peer, sys.executable, "-m", "venv", "--clear", venv)
        _set_up(peer, venv / "bin" / "pip", "install", "--compile", "-r", wanted)
        shutil.copy(wanted, installed)
    return venv / "bin" / "python"


def isolated(*command: object):
    """Like `measure`, with no network, and with mounts and processes that end with the program."""
    # Paths are left out, as each half of a run has its own scratch folder.
    key = " ".join(str(word) for word in command if not isinstance(word, Path))
    if os.geteuid() == 0:
        namespaces = ("--mount", "--net", "--ipc", "--pid", "--mount-proc", "--kill-child")
        measured_by_root[key] = measure("unshare", *namespaces, *command)
    if key not in measured_by_root:
        raise UnavailableError("the peer needs root")
    return measured_by_root[key]


def containers(engine: str, scratch: Path, *args: object):
    unpacked = _CACHE / "containers"
    if not (unpacked / "complete").exists():
        packages = ("docker.io", "podman", "runc", "busybox-static")
        _set_up("Docker and Podman", ROOT / "scripts" / "unpack-debs", unpacked, *packages)
        (unpacked / "complete").touch()
    program = (sys.executable, "-m", "benchmarks.peers.containers")
    return isolated(*program, engine, unpacked, scratch, *args)


def codex(*args: object):
    program = ROOT / ".cache" / "agents" / "bin" / "codex"
    if not (program.exists() and shutil.which("node")):
        raise UnavailableError("Codex is missing: `scripts/get-tools node agents` gets it")
    timer = (sys.executable, "-m", "benchmarks.peers.codex_run")
    return measure(ROOT / "scripts" / "offline", *timer, program, *args)


def _set_up(peer: str, *command: object) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UnavailableError(f"{peer} could not be set up: {done.stderr.strip()[-500:]}")

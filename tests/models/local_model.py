"""A real model under llama.cpp, which `scripts/get-local-model` sets up."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from forkback.models import ProviderModel

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".cache/local-model"
WINDOW = 8192
WIRE_FORMATS = {"anthropic": "", "openai": "/v1", "openai-chat": "/v1"}
"""Each provider, and what it wants after the server's address."""


def is_set_up() -> bool:
    return (FOLDER / "model.gguf").exists() and (FOLDER / "llama-server").exists()


def local_model(provider: str, url: str, max_tokens: int = 80) -> ProviderModel:
    return ProviderModel(
        f"{provider}:smollm",
        base_url=url + WIRE_FORMATS[provider],
        api_key="",
        settings={"max_tokens": max_tokens},
    )


@contextmanager
def llama_server() -> Iterator[str]:
    """Gives the address of a server on the loopback."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [
        *(FOLDER / "llama-server", "--model", FOLDER / "model.gguf", "--ctx-size", str(WINDOW)),
        *("--host", "127.0.0.1", "--port", str(port), "--parallel", "1", "--offline"),
        *("--temp", "0"),
        # These let BLAS do the attention, which portable builds are otherwise slow at.
        *("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"),
        # The model's own template leaves tools out.
        *("--jinja", "--chat-template-file", ROOT / "scripts/local-model/smollm-tools.jinja"),
    ]
    # Threads that spin while they wait are many times slower on a busy machine.
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    with subprocess.Popen([*command, "--verbosity", "1"], env=environment) as server:
        try:
            while not _is_ready(port):
                if server.poll() is not None:
                    raise RuntimeError(f"llama-server exited with status {server.returncode}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def _is_ready(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False

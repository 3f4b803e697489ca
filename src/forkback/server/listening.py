"""The app on a port of its own."""

import resource
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from forkback.errors import ForkbackError
from forkback.server.app import AgentServer

_GRACE = 5


def listen(app: AgentServer, host: str, port: int, announce: Callable[[str], object]) -> None:
    """Serve until a signal ends it. `announce` gets the address."""

    class Server(uvicorn.Server):
        async def main_loop(self) -> None:
            # The runs must stop before the shutdown, which waits for their event streams to end.
            async with app.lifespan():
                await super().main_loop()

    with suppress(ValueError, OSError):  # Each run needs several descriptors.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise ForkbackError(
            f"Cannot listen on {host} port {port}: {error}. Name another with --host or --port."
        ) from None
    # Connections inherit this option. Without it, each small event waits for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=_GRACE
    )
    with listener:
        shown = f"[{host}]" if family == socket.AF_INET6 else host
        announce(f"http://{shown}:{listener.getsockname()[1]}")
        Server(config).run([listener])

"""Speaking the protocol on standard input and output, with nothing else among the messages."""

import asyncio
import os
import stat
import sys
from functools import cache

import acp

from forkback.errors import UsageError
from forkback.integrations.acp.server import Server


def run_acp(server: Server) -> None:
    """Serve an editor until it leaves. From now on, whatever is printed goes to standard error."""
    if not isinstance(server, Server):
        raise UsageError(f"run_acp takes AgentServerACP(agent), not {server!r:.80}.")
    asyncio.run(_serve(server, *claim_stdio()))


@cache
def claim_stdio() -> tuple[int, int]:
    """Move the editor's pipes to descriptors that no tool, library or child process knows of."""
    if not all(stat.S_IFMT(os.fstat(fd).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK) for fd in (0, 1)):
        raise UsageError("This speaks to an editor over pipes. Name it in your editor's settings.")
    pipes = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout.flush()  # Earlier output that is still buffered goes to standard error too.
    return pipes


async def _serve(server: Server, incoming: int, outgoing: int) -> None:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    await loop.connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(incoming, "rb")
    )
    transport, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), os.fdopen(outgoing, "wb")
    )
    writer = asyncio.StreamWriter(transport, protocol, None, loop)
    try:
        # The SDK's type asks for every optional method. Forking is still marked unstable.
        await acp.run_agent(server, writer, reader, use_unstable_protocol=True)  # type: ignore[arg-type]
    finally:
        await server.close()

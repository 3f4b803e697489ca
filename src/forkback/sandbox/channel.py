"""Lets a command in a sandbox ask something of the host, and wait for the answer.

Hooks ask at every step, so the asking side is a short `sh` script. It leaves its request in a
scratch directory, where a relay picks it up. The relay is an ordinary job that talks to the host
over its standard streams, so this works under every driver, and the host opens no file of the
sandbox.
"""

import shlex
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Self

from forkback.errors import ForkbackError
from forkback.sandbox.output import Output
from forkback.sandbox.process import Exit, Process
from forkback.sandbox.protocol import SCRATCH, Job

ARGUMENT_END = b"\x1f"
"""In a request that was made of arguments, this follows each."""

_REQUEST_END = b"\x1e"
_LONGEST_REQUEST = 32 << 20
_PATIENCE = 5.0

# Each pipe is opened for both reading and writing, as such an open never waits for the other side.
_ASK = r"""#!/bin/sh
PATH=/usr/bin:/bin:$PATH
cd "${0%/*}" 2>/dev/null && read -r relay <relay && kill -0 "$relay" 2>/dev/null || exit 1
mkfifo $$.reply &
if [ $# = 0 ]; then cat; else printf '%s\037' "$@"; fi >$$ && wait $! || exit 1
exec 3<>$$.reply
echo $$ 1<>requests
IFS= read -r reply <&3
printf %s "$reply"
"""
_SET_UP = rf"""PATH=/usr/bin:/bin:$PATH
[ -d "${SCRATCH}" ] || mkdir -p "${SCRATCH}"
directory=$(mktemp -d "${SCRATCH}/channel.XXXXXX") && cd "$directory" && mkfifo requests || exit
trap 'rm -rf "$directory"; exit' TERM
echo $$ >relay
"""
_RELAY = r"""chmod +x ask
exec 3<>requests 2>/dev/null
printf '%s\036' "$directory"
while read -r asker <&3; do
  case $asker in '' | *[!0-9]*) continue ;; esac
  LC_ALL=C tr -d '\000\036' <"$asker"
  printf '\036'
  IFS= read -r reply || break
  printf '%s\n' "$reply" 1<>"$asker.reply"
  rm -f "$asker" "$asker.reply"
done
"""


class Channel:
    """In the sandbox, `DIRECTORY/ask` sends its arguments, or with none its standard input.

    It prints the answer, or exits with status 1 if the channel is closed.
    """

    def __init__(
        self,
        spawn: Callable[[Job], Process],
        answer: Callable[[bytes], str],
        files: Mapping[str, str] = {},
    ) -> None:
        """`answer` gets one request at a time, in another thread, and returns at most one line.

        Any command can send a request, so it is untrusted. `files` are put in the directory.
        """
        writes = "".join(
            f"printf %s {shlex.quote(text)} >{shlex.quote(name)}\n"
            for name, text in {**files, "ask": _ASK}.items()
        )
        job = Job(_SET_UP + writes + _RELAY, "/", streamed=True, interactive=True, scratch=True)
        self._relay = spawn(job)
        self._requests = _requests(self._relay)
        if (directory := next(self._requests, None)) is None:
            raise ForkbackError("The sandbox has no place for hooks. Try `forkback doctor`.")
        self.directory = directory.decode()
        """Its path in the sandbox. No snapshot holds it."""
        self._thread = threading.Thread(target=self._serve, args=(answer,), daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._relay.signal(signal.SIGTERM)
        self._thread.join(_PATIENCE)
        self._relay.kill()
        self._thread.join()

    def _serve(self, answer: Callable[[bytes], str]) -> None:
        with suppress(ForkbackError):  # If the daemon has gone, the asker's own job reports it.
            for request in self._requests:
                reply = ""
                try:
                    reply = answer(request).replace("\n", " ")
                finally:
                    self._relay.write(f"{reply}\n".encode())


def _requests(relay: Process) -> Iterator[bytes]:
    with closing(relay):
        request = Output(_LONGEST_REQUEST, 0)
        while not isinstance(event := relay.read(), Exit):
            if event and event.stream == "stdout":
                *ends, start = event.data.split(_REQUEST_END)
                for end in ends:
                    request.add(end)
                    yield request.kept
                    request = Output(_LONGEST_REQUEST, 0)
                request.add(start)

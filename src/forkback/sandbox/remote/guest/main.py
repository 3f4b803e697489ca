"""Answers one request, which is in the last argument or else in a file.

It names a `module.function` of this package, which gives a value and some bytes.
"""

from __future__ import annotations

import json
import os
import signal
import sys
from base64 import b64decode, b64encode
from importlib import import_module

from forkback.sandbox.remote.guest import wire


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # A job's `pkill python3` is not meant for us.
    key, *inline = sys.argv[1:]
    if inline:
        request = b64decode(inline[0])
    else:
        with open(f"{wire.HOME}/mail/{key}", "rb") as file:
            request = file.read()
        os.unlink(file.name)
    header, data = wire.unpack(request)
    fields = json.loads(header)
    if data:
        fields["data"] = data
    module, function = fields.pop("call").split(".")
    reply = wire.pack(*getattr(import_module(f"{__package__}.{module}"), function)(**fields))
    if len(reply) > wire.INLINE_SIZE:
        with open(f"{wire.HOME}/mail/{key}.reply", "wb") as out:
            out.write(reply)
        reply = b""
    print(f"\n{wire.MARK}{b64encode(reply).decode()}")

"""Calls to the guest program. A job can tamper with that, so each reply is checked."""

import io
import marshal
import os
import re
import zipfile
import zlib
from base64 import b64decode, b64encode
from functools import cache
from importlib.resources import files
from importlib.util import MAGIC_NUMBER
from typing import Any, TypeVar

import msgspec

from forkback.errors import ForkbackError
from forkback.sandbox.remote.fleet import Fleet
from forkback.sandbox.remote.guest import wire
from forkback.sandbox.remote.vendor import Machine

_Reply = TypeVar("_Reply")
_REPLY = re.compile(rf"^{wire.MARK}(\S*)", re.MULTILINE)
_UNCHECKED_BYTECODE = MAGIC_NUMBER + b"\1".ljust(12, b"\0")
_PACKAGES = ("forkback", "forkback/sandbox", "forkback/sandbox/remote")
_SHARED_MODULES = ("child", "copying", "file_server", "host", "output", "process")


class Link:
    def __init__(self, fleet: Fleet, machine: Machine) -> None:
        self._fleet = fleet
        self._machine = machine

    def install(self) -> None:
        self._fleet.call(self._machine.wait_until_ready)
        self._fleet.call(lambda: self._machine.upload(wire.PROGRAM, _program()))

    def tell(self, call: str, data: bytes = b"", **fields: Any) -> bytes:
        return self.ask(type(None), call, data, **fields)[1]

    def ask(
        self, kind: type[_Reply], call: str, data: bytes = b"", **fields: Any
    ) -> tuple[_Reply, bytes]:
        request = wire.pack({"call": call, **fields}, data)
        # A vendor logs command lines, and variables may hold secrets.
        is_inline = len(request) <= wire.INLINE_SIZE and not fields.get("env")
        reply = self._fleet.call(lambda: self._exchange(request, is_inline))
        try:
            header, data = wire.unpack(reply)
            return msgspec.json.decode(header, type=kind), data
        except (zlib.error, msgspec.DecodeError) as error:
            raise self.garbled(error) from None

    def garbled(self, problem: object) -> ForkbackError:
        return ForkbackError(
            f"The {self._fleet.name} sandbox gave a reply that makes no sense: {problem}. "
            "Fork the last step to go on in a new one."
        )

    def _exchange(self, request: bytes, is_inline: bool) -> bytes:
        key = os.urandom(8).hex()
        argv, path = ["python3", "-IS", wire.PROGRAM, key], f"{wire.HOME}/mail/{key}"
        if is_inline:
            argv.append(b64encode(request).decode())
        else:
            self._machine.upload(path, request)
        output = self._machine.run(argv)
        if not (found := _REPLY.search(output)):
            raise ForkbackError(
                f"Forkback's program failed in the {self._fleet.name} sandbox, which needs python3 "
                f"(3.9 or later) and room on its disk. It said: {output.strip()[-500:]}"
            )
        if found[1]:
            return b64decode(found[1])
        reply = self._machine.download(f"{path}.reply")
        self._machine.run(["rm", f"{path}.reply"])
        return reply


@cache
def _program() -> bytes:
    """The guest's modules, as an archive that Python runs."""
    sandbox, packed = files("forkback.sandbox"), io.BytesIO()
    sources = {f"{package}/__init__.py": b"" for package in _PACKAGES}
    sources["__main__.py"] = b"from forkback.sandbox.remote.guest.main import main; main()"
    for name in _SHARED_MODULES:
        sources[f"forkback/sandbox/{name}.py"] = (sandbox / f"{name}.py").read_bytes()
    sources["forkback/notices.py"] = (files("forkback") / "notices.py").read_bytes()
    for module in (sandbox / "remote" / "guest").iterdir():
        if module.name.endswith(".py"):
            sources[f"{_PACKAGES[-1]}/guest/{module.name}"] = module.read_bytes()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, source in sources.items():
            archive.writestr(name, source)
            # It saves each call from compiling. A Python of another version takes the source.
            code = marshal.dumps(compile(source, name, "exec"))
            archive.writestr(f"{name}c", _UNCHECKED_BYTECODE + code)
    return packed.getvalue()

"""Downloads images with skopeo, which knows the user's logins, mirrors and signature policy."""

import re
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from forkback.errors import ForkbackError, UsageError
from forkback.sandbox.linux.images import sources
from forkback.store.space import size_of_files

_REFERENCE = re.compile(
    r"(?P<name>(?:(?P<host>[\w.-]+|\[[0-9a-f:]+\])(?::\d+)?/)?[a-z0-9][a-z0-9._/-]*)"
    r"(?::(?P<tag>\w[\w.-]*))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_OTHER_TRANSPORTS = ("oci-archive", "docker-daemon", "containers-storage", "dir")
"""These are skopeo's words for local places, which must not be sent to a registry as names."""
_PREAMBLE = re.compile(r'^"(Error parsing image name \\".*?\\": )?|"$')
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_REPORT_SECONDS = 0.2


class RegistryImage:
    def __init__(self, reference: str) -> None:
        parts = _REFERENCE.fullmatch(reference.removeprefix("docker://"))
        if not parts or parts["name"] in _OTHER_TRANSPORTS:
            raise UsageError(
                f"{reference[:200]!r} names no image. Give a registry's reference such as "
                "debian:12, or oci:DIR[:TAG], docker-archive:FILE or rootfs:DIR."
            )
        self.name: str = parts["name"]
        self.digest: str = parts["digest"] or ""
        suffix = f"@{self.digest}" if self.digest else f":{parts['tag'] or 'latest'}"
        self.reference = self.name + suffix
        # As with Docker, a registry on this machine needs no certificate.
        self._is_local = parts["host"] in _LOOPBACK

    def manifest(self) -> tuple[str, sources.Manifest]:
        """The manifest for this machine and its digest. No layer is downloaded."""
        first = self._inspect(self.reference)
        top = self.digest or sources.digest_of(first)
        return sources.for_this_machine(
            top, lambda digest: first if digest == top else self._inspect(f"{self.name}@{digest}")
        )

    def download(self, digest: str, folder: Path, report: Callable[[int], None]) -> None:
        """Put the blobs of a manifest in a folder, and report how many bytes have come."""
        folder.mkdir()
        trust = ["--src-tls-verify=false"] if self._is_local else []
        places = f"docker://{self.name}@{digest}", f"dir:{folder}"
        self._run(["copy", "--quiet", *trust, *places], lambda: report(size_of_files(folder)))

    def _inspect(self, reference: str) -> bytes:
        trust = ["--tls-verify=false"] if self._is_local else []
        return self._run(["inspect", "--raw", *trust, f"docker://{reference}"], lambda: None)

    def _run(self, arguments: list[str], meanwhile: Callable[[], None]) -> bytes:
        if not (program := shutil.which("skopeo")):
            raise ForkbackError(
                f"Pulling {self.reference} needs skopeo. Install it with your package manager, or "
                "write the image to a file with `docker save` and name it as docker-archive:FILE."
            )
        pipe = subprocess.PIPE
        with subprocess.Popen([program, *arguments], stdout=pipe, stderr=pipe) as skopeo:
            try:
                while True:
                    with suppress(subprocess.TimeoutExpired):
                        output, errors = skopeo.communicate(timeout=_REPORT_SECONDS)
                        break
                    meanwhile()
            finally:
                skopeo.kill()
        if skopeo.returncode:
            message = errors.decode(errors="replace").strip().rpartition("msg=")[2]
            cause = _PREAMBLE.sub("", message).replace('\\"', '"')
            raise ForkbackError(
                f"Could not pull {self.reference}: {cause[-500:]}. Check the name, and for a "
                "private image log in with `skopeo login`, `podman login` or `docker login`."
            )
        return output

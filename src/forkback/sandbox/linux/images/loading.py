"""From a reference to an unpacked image, with every digest checked."""

import gzip
import io
import os
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import zstandard

from forkback.errors import UsageError
from forkback.sandbox.libc import checked, libc
from forkback.sandbox.linux.images import sources
from forkback.sandbox.linux.images.cache import ImageCache, ImageRecord
from forkback.sandbox.linux.images.image import DIGEST, BadImageError, Image
from forkback.sandbox.linux.images.registry import RegistryImage
from forkback.sandbox.linux.images.sources import Blob, Source
from forkback.sandbox.linux.images.unpack import unpack
from forkback.snapshot import files

Progress = Callable[[str, int, int], None]
"""It is told the stage, the bytes that are done, and the stage's total."""

_MOST_LAYERS = 128
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_CHUNK = 1 << 20
_DAMAGE = (tarfile.TarError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError, EOFError)


class Loaded(NamedTuple):
    image: Image
    reference: str
    """The reference that another machine should use. For a registry, it names the digest."""


def load(cache: ImageCache, reference: str, progress: Progress = lambda *_: None) -> Loaded:
    """Find an image in the cache or add it, and claim it for the cache's store."""
    try:
        with cache.locks.pinned():
            loaded = _Loader(cache, progress).load(reference)
            cache.claim(loaded.image.digest)
    except (BadImageError, *_DAMAGE) as error:
        cause = str(error).partition("\n")[0].rstrip(":.")
        raise BadImageError(
            f"Cannot use the image {reference[:200]!r}: {cause}. Download or build it again."
        ) from error
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
        raise UsageError(
            f"Cannot read the image {reference[:200]!r}: {error.strerror}, at {error.filename!r}."
        ) from error
    return loaded


class _Loader:
    def __init__(self, cache: ImageCache, progress: Progress) -> None:
        self._cache = cache
        self._progress = progress
        self._read = self._total = self._written = 0

    def load(self, reference: str) -> Loaded:
        kind, _, place = reference.partition(":")
        place = os.path.expanduser(place)
        if kind == "oci":
            return Loaded(self._from(sources.from_layout(place)), reference)
        if kind == "docker-archive":
            with sources.from_archive(place) as source:
                return Loaded(self._from(source), reference)
        if kind == "rootfs":
            return Loaded(self._from_directory(place), reference)
        if kind == "sha256":
            if not DIGEST.fullmatch(reference):
                raise UsageError(f"{reference[:200]!r} is not a whole digest. Give all 64 digits.")
            if image := self._cache.get(reference):
                return Loaded(image, reference)
            raise UsageError(f"No image on this machine has the digest {reference}.")
        remote = RegistryImage(reference)
        image = self._from_registry(remote)
        return Loaded(image, f"{remote.name}@{image.digest}")

    def _from(self, source: Source) -> Image:
        if image := self._cache.get(source.digest):
            return image
        with self._staging() as scratch:
            return self._add(source, scratch)

    def _from_directory(self, top: str) -> Image:
        name = f"rootfs:{sources.fingerprint_directory(top)}"
        if image := self._cache.named(name):
            return image
        with self._staging() as scratch:
            image = self._cache.named(name) or self._add(
                sources.from_directory(top, scratch), scratch
            )
            self._cache.name(name, image.digest)
        return image

    def _from_registry(self, remote: RegistryImage) -> Image:
        """As with `docker run`, a reference that was pulled before needs no network."""
        known = self._cache.get(remote.digest) if remote.digest else None
        if image := known or self._cache.named(remote.reference):
            return image
        digest, manifest = remote.manifest()
        sources.check_size(total := sum(layer.size for layer in manifest.layers or ()))
        with self._staging() as scratch:
            if not (image := self._cache.get(digest)):
                folder = scratch / "blobs"
                remote.download(
                    digest, folder, lambda done: self._progress("Downloading", done, total)
                )
                self._progress("Downloading", total, total)
                image = self._add(sources.from_blobs(folder, digest, manifest), scratch)
            self._cache.name(remote.reference, digest)
        return image

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        """One process unpacks at a time, so those that want the same image do the work once."""
        with self._cache.locks.hold("staging"):
            files.remove(str(scratch := self._cache.staging))
            scratch.mkdir()
            try:
                yield scratch
            finally:
                files.remove(str(scratch))

    def _add(self, source: Source, scratch: Path) -> Image:
        if image := self._cache.get(source.digest):
            return image
        record = _record_of(source)
        sources.check_size(sum(blob.size for blob in source.blobs))
        missing = {
            layer: blob
            for layer, blob in zip(record.layers, source.blobs, strict=True)
            if not self._cache.layer_path(layer).exists()
        }
        self._total = sum(blob.size for blob in missing.values())
        for layer, blob in missing.items():
            self._unpack(blob, layer, scratch / layer)
        # A layer is trusted for good once it has its name, so it must survive a power cut by then.
        with files.directory(str(scratch)) as descriptor:
            checked(libc.syncfs(descriptor), "writing the image to the disk")
        for layer in missing:
            (scratch / layer).rename(self._cache.layer_path(layer))
        self._cache.add(source.digest, record)
        return cast(Image, self._cache.get(source.digest))

    def _unpack(self, blob: Blob, layer: str, target: Path) -> None:
        with blob.open() as file:
            start = file.read(len(_ZSTD))
            file.seek(0)
            stored = _Hashing(file, self._advance)
            content = _Hashing(_decompressed(stored, start), lambda _: None)
            with tarfile.open(fileobj=content, mode="r|") as archive:
                unpack(archive, str(target), self._charge)
            while padding := content.read(_CHUNK):
                self._charge(len(padding))
            for stream, digest in ((stored, blob.digest), (content, layer)):
                if digest and stream.digest != digest:
                    raise BadImageError(f"the layer {digest} does not match its content")

    def _advance(self, size: int) -> None:
        self._read += size
        self._progress("Unpacking", self._read, self._total)

    def _charge(self, size: int) -> None:
        self._written += size
        sources.check_size(self._written)


class _Hashing(io.RawIOBase):
    """A stream that hashes what is read through it."""

    def __init__(self, source: Any, on_read: Callable[[int], None]) -> None:
        self._source = source
        self._on_read = on_read
        self._hash = sha256()

    def read(self, size: int = -1) -> bytes:
        data: bytes = self._source.read(size)
        self._hash.update(data)
        self._on_read(len(data))
        return data

    @property
    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"


def _decompressed(stored: _Hashing, start: bytes) -> object:
    if start.startswith(_GZIP):
        return gzip.GzipFile(fileobj=stored)
    if start == _ZSTD:
        reader = cast(IO[bytes], stored)
        return zstandard.ZstdDecompressor().stream_reader(reader, read_across_frames=True)
    return stored


def _record_of(source: Source) -> ImageRecord:
    config, layers = source.config, source.config.rootfs.diff_ids
    if (config.os, config.architecture) != ("linux", sources.ARCHITECTURE):
        built_for = f"{config.os}/{config.architecture}"
        raise BadImageError(f"it is for {built_for[:40]}, not linux/{sources.ARCHITECTURE}")
    if len(layers) != len(source.blobs):
        raise BadImageError("its manifest and its configuration list different layers")
    if len(layers) > _MOST_LAYERS:
        raise BadImageError(f"it has more than {_MOST_LAYERS} layers")
    settings = config.config or sources.Settings()
    pairs = (pair.partition("=") for pair in settings.variables or ())
    # A shell cannot export a variable under any other name.
    variables = {name: value for name, _, value in pairs if name.isascii() and name.isidentifier()}
    return ImageRecord(layers, variables, settings.user or "", settings.workdir or "")

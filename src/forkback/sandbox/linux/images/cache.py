"""The unpacked images that all of a user's stores share.

layers/HEX          a layer, named by the digest of its uncompressed archive
records/HEX         an image's layers and settings, named by the image's digest
names/HEX           the digest that a reference stood for, named by the reference's hash
claims/HEX/STORE    an empty file for each store that uses the image
"""

import os
from collections.abc import Collection
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import msgspec

from forkback.errors import BusyError, ForkbackError
from forkback.sandbox.linux.images.image import Image, digits, is_opaque
from forkback.snapshot import files
from forkback.snapshot.snapshot import BaseImage
from forkback.snapshot.store import Store
from forkback.store.locks import Locks


class ImageRecord(msgspec.Struct):
    layers: list[str]
    """Their digests, the lowest first."""
    variables: dict[str, str]
    user: str
    workdir: str


class ImageCache:
    """Whoever adds or claims an image holds a pin of `locks`, which keeps `free` away."""

    def __init__(self, store: Store) -> None:
        self._store = Path(store.path)
        self._top = Path(store.stores).with_name("images")
        self.staging = self._top / "staging"
        self.locks = Locks(str(self._top))
        # The mode keeps other users away from the setuid programs in the layers.
        self._top.mkdir(0o700, exist_ok=True)
        for folder in ("layers", "records", "names", "claims", "locks"):
            (self._top / folder).mkdir(exist_ok=True)

    def layer_path(self, digest: str) -> Path:
        return self._top / "layers" / digits(digest)

    def version(self, digest: str) -> int | None:
        """A number that changes if the image is freed and unpacked again, or None without it."""
        with suppress(FileNotFoundError):
            return self._record_path(digest).stat().st_mtime_ns
        return None

    def get(self, digest: str) -> Image | None:
        if not (record := _read_record(self._record_path(digest))):
            return None
        layers: list[str] = []
        # Overlayfs refuses a directory that it is given twice, and ignores a root's opaque mark.
        for layer in dict.fromkeys(map(str, map(self.layer_path, reversed(record.layers)))):
            layers.append(layer)
            if is_opaque(layer):
                break
        return Image(digest, layers, record.variables, record.user, record.workdir)

    def require(self, base: BaseImage) -> Image:
        if image := self.get(base.digest):
            return image
        raise ForkbackError(how_to_get(base))

    def add(self, digest: str, record: ImageRecord) -> None:
        self._write(self._record_path(digest), msgspec.json.encode(record))

    def named(self, name: str) -> Image | None:
        with suppress(FileNotFoundError):
            return self.get(self._name_path(name).read_text("ascii"))
        return None

    def name(self, name: str, digest: str) -> None:
        self._write(self._name_path(name), digest.encode())

    def claim(self, digest: str) -> None:
        """Keep an image, even one that is yet to come, until this store's `gc` gives it up."""
        folder = self._top / "claims" / digits(digest)
        folder.mkdir(exist_ok=True)
        (folder / self._store.name).touch()

    def free(self, needed: Collection[str]) -> int:
        """Remove the images that no store needs, and return the bytes freed."""
        with suppress(BusyError), self.locks.exclusive(patience=1.0):
            # Layers are moved away first, so that a crash leaves none half removed.
            files.remove(str(self.staging))
            self.staging.mkdir()
            for layer in self._collect(needed):
                layer.chmod(0o700)
                layer.rename(self.staging / layer.name)
            size = sum(path.lstat().st_blocks * 512 for path in self.staging.rglob("*"))
            files.remove(str(self.staging))
            return size
        return 0

    def _collect(self, needed: Collection[str]) -> list[Path]:
        """Give up this store's other claims, and return the layers that nobody needs any more."""
        kept = set(map(digits, needed))
        for claim in list(self._top.glob("claims/*/*")):
            is_given_up = claim.name == self._store.name and claim.parent.name not in kept
            if is_given_up or not self._store.with_name(claim.name).exists():
                claim.unlink()
        for folder in self._top.glob("claims/*"):
            if any(folder.iterdir()):
                kept.add(folder.name)
            else:
                folder.rmdir()
        layers: set[Path] = set()
        for path in self._top.glob("records/*"):
            if path.name in kept and (record := _read_record(path)):
                layers.update(map(self.layer_path, record.layers))
            else:
                path.unlink()
        for path in self._top.glob("names/*"):
            if digits(path.read_text("ascii")) not in kept:
                path.unlink()
        return [path for path in self._top.glob("layers/*") if path not in layers]

    def _record_path(self, digest: str) -> Path:
        return self._top / "records" / digits(digest)

    def _name_path(self, name: str) -> Path:
        return self._top / "names" / sha256(os.fsencode(name)).hexdigest()

    def _write(self, path: Path, data: bytes) -> None:
        unfinished = self._top / os.urandom(8).hex()
        unfinished.write_bytes(data)
        unfinished.rename(path)


def how_to_get(base: BaseImage) -> str:
    return (
        f"The image {base.reference[:200]!r} ({base.digest}) is not on this machine. Give --image "
        "or image= with that reference, or with another copy of the same image, and it is fetched."
    )


def _read_record(path: Path) -> ImageRecord | None:
    """A record that a power cut left empty counts as missing, so the image is read again."""
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=ImageRecord)
    return None

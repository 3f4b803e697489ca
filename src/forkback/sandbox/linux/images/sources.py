"""Reads what an image consists of from an OCI layout, a Docker archive or a plain directory."""

import os
import platform
import stat
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import file_digest, sha256
from pathlib import Path
from typing import IO, Annotated, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from forkback.errors import UsageError
from forkback.sandbox.linux.images.image import DIGEST, BadImageError
from forkback.sandbox.linux.images.unpack import XATTR_PREFIX
from forkback.settings import MAX_IMAGE_BYTES
from forkback.snapshot import files, xattrs

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_TAG = "org.opencontainers.image.ref.name"
_LARGEST_DOCUMENT = 16 << 20

Digest = Annotated[str, msgspec.Meta(pattern=rf"^{DIGEST.pattern}\Z")]
_T = TypeVar("_T")


class _Platform(Struct):
    architecture: str = ""
    os: str = ""


class Descriptor(Struct):
    digest: Digest
    size: int = 0
    platform: _Platform | None = None
    annotations: dict[str, str] | None = None


class Manifest(Struct):
    """Either an image's manifest, or an index of `manifests`."""

    config: Descriptor | None = None
    layers: list[Descriptor] | None = None
    manifests: list[Descriptor] | None = None


class Settings(Struct, rename={"variables": "Env", "user": "User", "workdir": "WorkingDir"}):
    variables: list[str] | None = None
    user: str | None = None
    workdir: str | None = None


class _Layers(Struct):
    diff_ids: list[Digest]


class Config(Struct):
    rootfs: _Layers
    config: Settings | None = None
    architecture: str = ARCHITECTURE
    os: str = "linux"


class _Archived(Struct, rename="pascal"):
    config: str
    layers: list[str]
    repo_tags: list[str] | None = None


class Blob(NamedTuple):
    """A layer's archive, which may be compressed."""

    open: Callable[[], IO[bytes]]
    size: int
    digest: str = ""
    """That of its bytes as they are stored, where the format gives one."""


class Source(NamedTuple):
    digest: str
    config: Config
    blobs: list[Blob]


def check_size(size: int) -> None:
    if size > (limit := MAX_IMAGE_BYTES.read()):
        raise UsageError(
            f"The image is larger than {limit:,.0f} bytes. Raise {MAX_IMAGE_BYTES.name} to use it."
        )


def digest_of(data: bytes) -> str:
    return f"sha256:{sha256(data).hexdigest()}"


def parse(data: bytes, kind: type[_T], digest: str = "") -> _T:
    if digest and digest_of(data) != digest:
        raise BadImageError(f"{digest} does not match its content")
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise BadImageError(f"one of its descriptions is malformed ({error})") from None


def for_this_machine(digest: str, read: Callable[[str], bytes]) -> tuple[str, Manifest]:
    """Follow indexes from a digest down to the manifest for this machine."""
    manifest = parse(read(digest), Manifest, digest)
    if manifest.manifests is None:
        return digest, manifest
    for each in manifest.manifests:
        if each.platform in (None, _Platform(ARCHITECTURE, "linux")):
            return for_this_machine(each.digest, read)
    raise BadImageError(f"it has no build for linux/{ARCHITECTURE}")


def from_blobs(folder: Path, digest: str, manifest: Manifest) -> Source:
    """The image of a manifest, whose blobs lie in a folder under the digits of their digests."""
    if not manifest.config:
        raise BadImageError("its manifest names no configuration")
    config = parse(_document(folder, manifest.config.digest), Config, manifest.config.digest)
    blobs = [
        Blob(partial(_open_blob, folder, layer.digest), layer.size, layer.digest)
        for layer in manifest.layers or ()
    ]
    return Source(digest, config, blobs)


def from_layout(place: str) -> Source:
    directory, tag = _path_and_tag(place)
    listed = parse(Path(directory, "index.json").read_bytes(), Manifest).manifests or []
    named = [((each.annotations or {}).get(_TAG, ""), each) for each in listed]
    chosen = [each for name, each in named if not tag or tag in (name, name.rpartition(":")[2])]
    chosen = [each for each in chosen if each.platform in (None, _Platform(ARCHITECTURE, "linux"))]
    if len({each.digest for each in chosen}) != 1:
        raise _no_single_image(f"oci:{directory}", [name for name, _ in named])
    folder = Path(directory, "blobs/sha256")
    return from_blobs(folder, *for_this_machine(chosen[0].digest, partial(_document, folder)))


@contextmanager
def from_archive(place: str) -> Iterator[Source]:
    """An archive holds no manifest, so its digest is that of its configuration: the image's id."""
    path, tag = _path_and_tag(place)
    with tarfile.open(path) as archive:

        def opened(name: str) -> IO[bytes]:
            if name in archive.getnames() and (file := archive.extractfile(name)):
                return file
            raise BadImageError(f"it lacks {name[:200]!r}")

        listed = parse(opened("manifest.json").read(_LARGEST_DOCUMENT), list[_Archived])
        chosen = [
            each
            for each in listed
            if not tag or any(f"/{name}".endswith(f"/{tag}") for name in each.repo_tags or ())
        ]
        if len(chosen) != 1:
            tags = [name for each in listed for name in each.repo_tags or ()]
            raise _no_single_image(f"docker-archive:{path}", tags)
        data = opened(chosen[0].config).read(_LARGEST_DOCUMENT)
        stated = "sha256:" + Path(chosen[0].config).stem.removeprefix("sha256:")
        config = parse(data, Config, stated if DIGEST.fullmatch(stated) else "")
        blobs = [
            Blob(partial(opened, name), opened(name).seek(0, os.SEEK_END))
            for name in chosen[0].layers
        ]
        yield Source(digest_of(data), config, blobs)


def fingerprint_directory(top: str) -> str:
    """A text that changes whenever anything in a directory does."""
    marks, size = sha256(), 0
    for path, status in _walk(top):
        marks.update(repr((path, files.fingerprint(status))).encode())
        check_size(size := size + status.st_size)
    return marks.hexdigest()


def from_directory(top: str, scratch: Path) -> Source:
    """Copy a directory as an image of one layer, so that later changes to it reach no branch."""
    path = scratch / "rootfs.tar"
    with tarfile.open(path, "w") as archive:
        for file, status in _walk(top):
            if stat.S_ISSOCK(status.st_mode):
                continue
            member = archive.gettarinfo(file, os.path.relpath(file, top))
            member.uname = member.gname = ""
            if (member.uid, member.gid) == (os.geteuid(), os.getegid()):
                member.uid = member.gid = 0
            if not (member.isreg() or member.isdir()):
                archive.addfile(member)
                continue
            with files.opened(file) as descriptor:
                member.pax_headers = {
                    XATTR_PREFIX + os.fsdecode(name): os.fsdecode(value)
                    for name, value in xattrs.read(descriptor)
                }
                if member.isdir():
                    archive.addfile(member)
                    continue
                with open(descriptor, "rb", closefd=False) as content:
                    archive.addfile(member, content)
    with path.open("rb") as content:
        layer = f"sha256:{file_digest(content, 'sha256').hexdigest()}"
    blob = Blob(partial(_open_blob, scratch, path.name), path.stat().st_size)
    return Source(digest_of(layer.encode()), Config(_Layers([layer])), [blob])


def _walk(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Every entry in a fixed order, without what is mounted below, such as a chroot's /proc."""
    for entry in sorted(os.scandir(top), key=lambda each: each.name):
        yield entry.path, entry.stat(follow_symlinks=False)
        if entry.is_dir(follow_symlinks=False) and not os.path.ismount(entry.path):
            yield from _walk(entry.path)


def _open_blob(folder: Path, digest: str) -> IO[bytes]:
    return (folder / digest.removeprefix("sha256:")).open("rb")


def _document(folder: Path, digest: str) -> bytes:
    with _open_blob(folder, digest) as file:
        return file.read(_LARGEST_DOCUMENT)


def _path_and_tag(place: str) -> tuple[str, str]:
    """A path may hold colons too, so the longest start of the text that exists is the path."""
    path = place
    while ":" in path and not os.path.exists(path):
        path = path.rpartition(":")[0]
    return path, place[len(path) + 1 :]


def _no_single_image(reference: str, tags: list[str]) -> UsageError:
    known = ", ".join(filter(None, tags[:20])) or "none"
    return UsageError(f"Name one image, as {reference}:TAG. Its tags are: {known}.")

"""Makes container images from Debian's packages, in each of the forms that Forkback reads."""

import gzip
import io
import json
import os
import platform
import re
import subprocess
import tarfile
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from forkback.sandbox.linux import subordinate
from tests.support.programs import needs

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine())
PASSWD = "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n"
GROUP = "root:x:0:\napp:x:1000:\nstaff:x:50:app\n"
_ON_MUSL = (
    'int printf(const char *, ...), getuid(void); int main() { printf("musl %d", getuid()); }'
)


def has_real_users() -> bool:
    return os.geteuid() == 0 or bool(subordinate.first_ids())


def entry(name, data=b"", kind=tarfile.REGTYPE, **fields):
    member = tarfile.TarInfo(name)
    data = data.encode() if isinstance(data, str) else data
    member.type, member.size, member.mtime = kind, len(data), 1_700_000_000
    member.mode = 0o755 if kind == tarfile.DIRTYPE else 0o644
    for field, value in fields.items():
        setattr(member, field, value)
    return member, data


def folder(name, **fields):
    return entry(name, kind=tarfile.DIRTYPE, **fields)


def symlink(name, target):
    return entry(name, kind=tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return entry(name, kind=tarfile.LNKTYPE, linkname=target)


def layer(*entries) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for member, data in entries:
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@cache
def base_layer() -> bytes:
    """BusyBox with the C library that it needs, and a program on musl. No bash and no Python."""
    tiny, triplet = Path(needs("tiny")), f"{platform.machine()}-linux-musl"
    busybox = next(tiny.glob("**/bin/busybox"))
    musl = next(tiny.glob(f"**/lib/{triplet}/libc.so"))
    loader = f"/lib/ld-musl-{platform.machine()}.so.1"
    with TemporaryDirectory() as scratch:
        linked = [next(tiny.glob(f"**/{triplet}/Scrt1.o")), musl, f"-Wl,-dynamic-linker,{loader}"]
        compile_it = ["cc", "-nostdlib", "-o", f"{scratch}/a", "-xc", "-", "-xnone", *linked]
        subprocess.run(compile_it, input=_ON_MUSL.encode(), check=True)
        program = (
            Path(scratch, "a")
            .read_bytes()
            .replace(bytes(musl), b"libc.so".ljust(len(bytes(musl)), b"\0"))
        )
    libraries = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", busybox], text=True))
    applets = set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}
    return layer(
        *(entry(path[1:], Path(path).read_bytes(), mode=0o755) for path in libraries),
        entry(loader[1:], musl.read_bytes(), mode=0o755),
        entry("bin/on-musl", program, mode=0o755),
        entry("bin/busybox", busybox.read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "/bin/busybox") for name in sorted(applets)),
        symlink("usr/bin/env", "/bin/busybox"),
        entry("etc/passwd", PASSWD),
        entry("etc/group", GROUP),
        folder("root", mode=0o700),
        folder("home/app", uid=1000, gid=1000),
    )


def digest(data: bytes) -> str:
    return f"sha256:{sha256(data).hexdigest()}"


def _config(layers, settings) -> bytes:
    rootfs = {"type": "layers", "diff_ids": [*map(digest, layers)]}
    described = {"architecture": ARCHITECTURE, "os": "linux", "config": settings, "rootfs": rootfs}
    return json.dumps(described).encode()


def _kind_of(blob: bytes) -> str:
    return "layer.v1.tar" + {b"\x1f\x8b": "+gzip", b"\x28\xb5": "+zstd"}.get(blob[:2], "")


def write_layout(directory: Path, layers, tag="latest", compress=None, **settings) -> str:
    """Add an image to an OCI layout, and return its reference."""
    (blobs := directory / "blobs/sha256").mkdir(parents=True, exist_ok=True)

    def put(kind, data):
        (blobs / digest(data)[7:]).write_bytes(data)
        media_type = f"application/vnd.oci.image.{kind}"
        return {"mediaType": media_type, "digest": digest(data), "size": len(data)}

    compress = compress or (lambda data: gzip.compress(data, 1, mtime=0))
    manifest = {
        "schemaVersion": 2,
        "config": put("config.v1+json", _config(layers, settings)),
        "layers": [put(_kind_of(blob), blob) for blob in map(compress, layers)],
    }
    named = put("manifest.v1+json", json.dumps(manifest).encode())
    named["annotations"] = {"org.opencontainers.image.ref.name": tag}
    index = directory / "index.json"
    earlier = json.loads(index.read_text())["manifests"] if index.exists() else []
    index.write_text(json.dumps({"schemaVersion": 2, "manifests": [*earlier, named]}))
    (directory / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{directory}:{tag}"


def debian_image(directory: Path, *layers, **settings) -> str:
    """Debian with bash, apt, Python and Git, beneath any further layers, as an OCI layout."""
    root = Path(needs("debian")).read_bytes()
    return write_layout(directory, [root, *layers], compress=bytes, **settings)


def write_archive(path: Path, layers, **settings) -> str:
    """Write an image as `docker save` does, and return its reference."""
    config = _config(layers, settings)
    names = [f"{digest(each)[7:]}/layer.tar" for each in layers]
    listed = [{"Config": f"{digest(config)[7:]}.json", "RepoTags": None, "Layers": names}]
    documents = entry("manifest.json", json.dumps(listed)), entry(listed[0]["Config"], config)
    path.write_bytes(layer(*documents, *map(entry, names, layers)))
    return f"docker-archive:{path}"

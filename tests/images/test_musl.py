"""An image like Alpine: BusyBox linked to musl, with no glibc, no bash and no Python."""

import platform
from pathlib import Path

from forkback import Permissions
from tests.sandbox.test_images import COUNT, COUNTER
from tests.support.files import sh
from tests.support.images import GROUP, PASSWD, entry, folder, layer, symlink, write_layout
from tests.support.programs import needs

APPLETS = "sh cat chown echo grep id ls mkdir mkfifo mv rm sed sleep stat su touch"


def musl_layer() -> bytes:
    machine = platform.machine()
    libc = next(Path(needs("tiny")).glob(f"**/lib/{machine}-linux-musl/libc.so"))
    return layer(
        entry(f"lib/ld-musl-{machine}.so.1", libc.read_bytes(), mode=0o755),
        entry("bin/busybox", Path(needs("musl")).read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in APPLETS.split()),
        symlink("usr/bin/env", "/bin/busybox"),
        entry("etc/passwd", PASSWD),
        entry("etc/group", GROUP),
        folder("home/app", uid=1000, gid=1000),
        entry("app/old/file", "one\n"),
    )


def test_files_users_and_live_processes_on_musl(repo, tmp_path):
    needs("criu")
    task = repo.branch(image=write_layout(tmp_path / "i", [musl_layer()], WorkingDir="/app"))
    mapped = sh(task, "cat /proc/$$/maps; cat /proc/self/maps")
    assert "ld-musl" in mapped and "libc.so.6" not in mapped
    assert sh(task, "touch mine; chown app:staff mine; stat -c %U:%G mine") == "app:staff\n"
    assert sh(task, "su app -c 'id -un; touch /tmp/made; stat -c %U /tmp/made'") == "app\napp\n"
    assert task.exec("id -un; cat", user="app", stdin="in").output == "app\nin"
    assert sh(task, "mv old new; cat new/file") == "one\n"

    sh(task, f"mkfifo /tmp/in /tmp/out; sh -c '{COUNTER}' >/dev/null 2>&1 &")
    assert sh(task, COUNT) == "1\n"
    live, fork = task.head, repo.fork(task, "fork", strict=True)
    assert [sh(branch, COUNT) for branch in (fork, fork, task)] == ["2\n", "3\n", "2\n"]
    task.revert(live, strict=True)
    assert sh(task, f"{COUNT}; stat -c %U mine") == "2\napp\n"
    restarted = repo.fork(task, "restarted", permissions=Permissions(network=["none"]))
    assert sh(restarted, COUNT) == "1\n"

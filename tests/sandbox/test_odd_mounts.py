"""No mount on the host stops a sandbox. Each test makes its mounts in a namespace of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import needs

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make these mounts")

AS_PLAIN_USER = Path(__file__).parents[2] / "scripts/as-plain-user"
# Only this command can meet its mounts. They end with its process namespace, and `timeout` ends
# that even if pytest was killed.
ISOLATED = ["timeout", "-sKILL", "100", "unshare", "--pid", "--mount-proc", "--kill-child"]
# A FUSE mount hangs while its descriptor is open and unread, and is dead once that is closed.
FUSE = (
    "mount -i -t fuse -o fd=7,rootmode=40000,user_id=0,group_id=0,allow_other none $1 7<>/dev/fuse"
)
HELPERS = rf"""
dead() {{ mkdir -p $1; {FUSE}; }}
hung() {{ mkdir -p $1; exec 7<>/dev/fuse; {FUSE.partition(" 7<>")[0]}; }}
tmpfs() {{ mkdir -p "$1"; mount -t tmpfs -o mode=${{2:-777}} none "$1"; }}
overlay() {{
  top=$(mktemp -d -p /mnt); mkdir -p $top/upper $top/work $2; chmod 777 $top/upper
  mount -t overlay -o lowerdir=$1,upperdir=$top/upper,workdir=$top/work none $2
}}
twice_stacked() {{ mkdir -p /mnt/base; overlay /mnt/base /mnt/once; overlay /mnt/once $1; }}
"""


@pytest.fixture(params=["root", "plain"])
def on_host(request, tmp_path):
    """Run `mounts` as root, and then `script` as each kind of user, with /var/opt/home as home."""
    scratch = tmp_path / "disk"
    scratch.mkdir()
    scratch.chmod(0o777)

    def run(mounts: str, script: str) -> str:
        user = f"""
            export HOME=/var/opt/home FORKBACK_HOME=/var/opt/data FORKBACK_DRIVER=linux
            mkdir /var/opt/project; cd /var/opt/project; trap 'forkback stop >/dev/null' EXIT
            x() {{ forkback exec -- sh -c "$1"; }}
            {script}"""
        root = f"""{HELPERS}
            mount --bind {scratch} /var/opt; mount -t tmpfs none /mnt; mount -t tmpfs none /run
            mkdir -m 777 /var/opt/home
            {mounts}
            "$@" 7>&-"""
        become = [AS_PLAIN_USER] if request.param == "plain" else []
        command = [*ISOLATED, "bash", "-ec", root, "bash", *become, "bash", "-ec", user]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        tools = Path(__file__).parents[2] / ".cache"
        env = os.environ | {"PATH": path, "PYTHON": sys.executable}
        env |= {"SHARE": str(tools)} if tools.exists() else {}
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        assert done.returncode == 0, done.stdout.decode(errors="replace")
        return done.stdout.decode(errors="replace")

    return run


def test_a_chroot_shows_without_the_hosts_processes_or_devices(on_host):
    mounts = """
        mkdir -p /var/opt/chroot/{proc,sys,dev}; cd /var/opt/chroot; echo inside >file
        mount -t proc proc proc; mount -t sysfs sys sys; mount --rbind /dev dev"""
    said = on_host(
        mounts,
        """x 'cd /var/opt/chroot; cat file; ls proc; test -d sys/kernel && ! head -c1 dev/zero'
        forkback stop; echo again; x true""",
    )
    first, _, second = said.partition("again\n")
    assert "inside\n" in first
    assert "'/var/opt/chroot/proc' is left out" in first
    assert "cpuinfo" not in first
    assert second == ""


def test_odd_mounts_of_every_kind_leave_capture_and_live_forks_working(on_host):
    needs("criu")
    mounts = r"""
        for top in /var/opt/odd /var/opt/home; do
          mkdir -p $top; cd $top
          dead $top/dead; hung $top/hung; twice_stacked $top/stacked
          tmpfs locked 700; tmpfs locked/inner; tmpfs unlistable 733; tmpfs unlistable/inner
          tmpfs shadowed/inner; tmpfs shadowed
          echo bound >/mnt/file; touch file; mount --bind /mnt/file file
          mkdir /mnt/gone gone; mount --bind /mnt/gone gone; rmdir /mnt/gone
          name=$'a b,c:d\\e\nf\xff\xe2\x80\xa8 - overlay'; tmpfs "$name"; echo odd >"$name/f"
        done"""
    script = """
        x 'for top in /var/opt/odd ~; do cat $top/file $top/a\\ b*/f; done'
        x 'cd ~/a\\ b*; echo kept | tee ~/note new >/dev/null; sleep 600 & echo $! >~/pid'
        forkback fork --strict main other >/dev/null 2>&1
        forkback exec -b other -- sh -c 'kill $(cat ~/pid) && cat ~/note ~/a\\ b*/new'
        forkback doctor >/dev/null; ls ~/a\\ b*"""
    lines = on_host(mounts, script).splitlines()
    notices = [line for line in lines if line.startswith("forkback:")]
    assert all("/gone' is left out" in notice for notice in notices)
    output = [line for line in lines if line not in notices]
    assert output == ["bound", "odd", "bound", "odd", "kept", "kept", "f"]


def test_a_home_that_cannot_have_an_overlay_is_read_only_and_keeps_its_secrets(on_host):
    mounts = "twice_stacked /var/opt/home; cd /var/opt/home; mkdir .ssh; echo 1 >.ssh/id; echo 2 >f"
    said = on_host(mounts, "x 'test -s ~/f && ! cat ~/.ssh/id && ! touch ~/new'; forkback doctor")
    assert said.count("'/var/opt/home' shows the host's files read-only") == 2


def test_thousands_of_mounts(on_host):
    mounts = """
        mkdir -p /mnt/many /var/opt/a-folder-of-many-mounts; tmpfs /mnt/many/first
        cd /mnt/many; for n in $(seq 11); do mkdir $n; mount --rbind . $n; done
        mount --rbind . /var/opt/a-folder-of-many-mounts"""
    assert on_host(mounts, "x 'ls -d /var/opt/a-*/11/10/first'").endswith("/first\n")


def test_programs_under_run_are_found_and_nothing_else_there(on_host):
    mounts = r"""
        mkdir -p /run/user/7/{fnm,real/bin} /var/opt/home/node/bin; cd /run/user/7
        ln -s /var/opt/home/node fnm/1_2; echo secret >token
        echo 'echo linked' >fnm/1_2/bin/one; echo 'echo real' >real/bin/two
        chmod -R a+rwx . /var/opt/home"""
    connect = "import socket; print(socket.socket(1).connect_ex('/run/user/7/real/bin/agent'))"
    listen = (
        "import socket, subprocess, sys; s = socket.socket(1); s.bind('/run/user/7/real/bin/agent')"
        "; s.listen(); subprocess.run(sys.argv[1:])"
    )
    script = f"""
        x true; PATH=/run/user/7/fnm/1_2/bin:/run/user/7/real/bin:/run/user/7:$PATH
        forkback exec -b other -- sh -c 'one; two; ls /run/user/7'
        python -c "{listen}" forkback exec -b other -- python -c "{connect}" """
    assert on_host(mounts, script).split() == ["linked", "real", "real", "111"]


def test_a_store_that_cannot_hold_layers_is_named_as_the_cause(on_host):
    said = on_host("twice_stacked /var/opt/data", "x 'echo hello' || forkback log")
    assert "Point FORKBACK_HOME at" in said
    assert "$ sh -c 'echo hello' (exit 125)" in said

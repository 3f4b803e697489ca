"""A restart runs a process as it was started, whatever it has done to itself since."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from forkback import Repo
from forkback.repo.repo import core_of
from tests.support.files import sh, write
from tests.support.programs import needs
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's /proc.")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="Only root can change user.")


@pytest.fixture(params=["linux", "portable"])
def repo(request, workspace, monkeypatch):
    monkeypatch.setenv("FORKBACK_CRIU", "/nonexistent/criu")
    with Repo.open(workspace, driver=request.param) as opened:
        yield opened


@pytest.fixture(params=["cc", "no cc"])
def compiler(request, tmp_path, monkeypatch):
    if request.param == "no cc":
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/cc").symlink_to("/bin/false")
        monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return request.param == "cc"


def until(line):
    return f"timeout 60 sh -c {shlex.quote(f'until {line}; do sleep 0.02; done')}"


def restart(repo, branch):
    repo.stop(branch)
    notices = " ".join(branch.exec("true").notices)
    assert "restarted, not restored" in notices
    assert "has ended" not in notices


def test_real_servers_that_were_started_by_a_script(compiler, repo, workspace):
    redis, nginx = needs("redis"), needs("nginx")
    write(
        workspace,
        {
            "etc/redis.conf": "port 0\nunixsocket redis.sock\ndir data\ndaemonize yes\n",
            "data/.keep": "",
            "etc/nginx.conf": """user root; pid nginx.pid; events {}
                http { access_log off; client_body_temp_path t; proxy_temp_path t;
                       fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
                       server { listen unix:nginx.sock; return 200 served; } }""",
            "start.sh": f"""{redis} etc/redis.conf --dbfilename 'two words.rdb'
                {nginx} -p . -e error.log -c etc/nginx.conf""",
        },
    )
    main = repo.branch("main")
    ask = f"{redis.removesuffix('server')}cli -s data/redis.sock"
    # Redis wipes its variables. With no compiler it gets the step's, so those must hold this one.
    unpacked = re.findall(rb'(LD_LIBRARY_PATH)="(.*?)"', Path(redis).read_bytes())
    env = {name.decode(): value.decode() for name, value in unpacked if not compiler}
    line = f"sh start.sh && {until(f'{ask} ping')}; {ask} set kept 1; {ask} save"
    assert main.exec(line, env=env).exit_code == 0
    sh(main, "rm nginx.sock")  # nginx refuses to start over a socket that it left behind.
    restart(repo, main)
    sh(main, until(f"{ask} ping"))
    assert sh(main, f"{ask} incr kept; ls data/*.rdb") == "2\ndata/two words.rdb\n"
    assert sh(main, "curl -sS --noproxy '*' --unix-socket nginx.sock http://x/") == "served"


def test_postgres_which_moves_into_its_data_and_never_runs_as_root(compiler, repo, main):
    as_user = "runuser -u nobody --" if os.geteuid() == 0 else ""
    if as_user and core_of(repo).driver.name == "portable":
        pytest.skip("Other users cannot enter the portable driver's directories.")
    sockets = "/tmp" if as_user else "${TMPDIR:-/tmp}"
    prefix = f"cd {sockets}; PATH={needs('postgres')}:$PATH PGHOST=$PWD {as_user}"
    sh(main, f"{prefix} initdb -N -A trust -D pg")
    sh(main, f"""{prefix} pg_ctl -D pg -l pg/log -o "-h '' -k $PWD" start""")
    query = f"{prefix} psql -qtA postgres -c"
    sh(main, f"{query} 'CREATE TABLE t AS SELECT 1 n'")
    restart(repo, main)
    sh(main, f"{prefix} {until('pg_isready')}")
    assert sh(main, f"{query} 'INSERT INTO t VALUES (2); SELECT sum(n) FROM t'") == "3\n"


WANDERER = """
#include <stdio.h>
#include <unistd.h>
int main(int count, char **arguments) {
    FILE *log = fopen("starts", "a");
    fprintf(log, "%s %d\\n", arguments[1], getuid());
    fclose(log);
    if (fork() || setsid() < 0 || fork()) return 0;
    return chdir("src") || pause();
}
"""


def test_a_static_daemon_that_forks_twice_and_moves(repo, workspace):
    build = ["cc", "-static", "-xc", "-", "-o", workspace / "wanderer"]
    subprocess.run(build, input=WANDERER, text=True, check=True)
    main = repo.branch("main")
    sh(main, "./wanderer 'two words'")
    for _ in range(2):
        restart(repo, main)
    assert sh(main, "cat starts") == f"two words {os.getuid()}\n" * 3


SLOW_TO_LAUNCH = """
#include <sys/wait.h>
#include <unistd.h>
int main(void) {
    if (fork()) return 0;
    if (!vfork()) {
        usleep(300000);
        _exit(0);
    }
    wait(0);
    return execlp("sleep", "sleep", "600", (char *)0);
}
"""


def test_a_step_waits_for_a_fork_that_is_kept_from_becoming_its_program(repo, workspace):
    """The parent of a `vfork` is held up without using a processor, as on a busy machine."""
    build = ["cc", "-xc", "-", "-o", workspace / "slow"]
    subprocess.run(build, input=SLOW_TO_LAUNCH, text=True, check=True)
    step = repo.branch("main").exec("./slow").commit
    assert [each.command for each in core_of(repo).snapshot(step).processes] == ["sleep 600"]


DISGUISED = """
open(LOG, ">>starts"); printf LOG "%s|%s|%o\\n", "@ARGV", $ENV{MARK}, umask; close LOG;
exit if fork; chdir "/usr"; umask 0; $0 = "worker: " . "x" x 9000; fork; sleep 600
"""


def test_a_daemon_that_overwrites_all_that_it_was_given(repo, workspace):
    write(workspace, {"src/daemon.pl": DISGUISED})
    main = repo.branch("main")
    sh(main, 'umask 027; word="a  b"; MARK=kept env -C src perl daemon.pl "$word"')
    sh(main, "true")
    for _ in range(2):
        restart(repo, main)
    assert sh(main, "cat src/starts") == "a  b|kept|27\n" * 3
    assert [process.command for process in repo.ps()] == ["perl daemon.pl a  b"] * 2


@as_root
def test_a_restart_gains_no_privilege(compiler, repo, main):
    drop = "$( = $) = '65534 65534'; $< = $> = 65534; sleep 601"
    sh(main, "cd /; setpriv --reuid 65533 --regid 65532 --groups 7,8 sleep 600 &")
    sh(main, f"cd /; perl -e {shlex.quote(drop)} &")

    def users():
        pids = ",".join(str(process.pid) for process in repo.ps())
        return sorted(map(str.split, sh(main, f"ps -o uid=,gid=,supgid= -p {pids}").splitlines()))

    expected = [["65533", "65532", "7,8"], ["65534", "65534", "65534"]]
    wait_until(lambda: users() == expected)
    restart(repo, main)
    wait_until(lambda: users() == expected)


def test_a_process_that_fails_at_its_restart_is_named_with_its_output(repo, main):
    sh(main, f"perl -e 'mkdir q(lock) or die q(locked out); sleep 600' & {until('[ -d lock ]')}")
    repo.stop(main)
    notices = " ".join(main.exec("true").notices + main.exec("true").notices)
    assert "has ended since its restart. It printed: locked out" in notices


def test_a_nested_sandbox_hears_nothing_of_the_preloaded_libraries(repo, main):
    if core_of(repo).driver.name == "portable":
        pytest.skip("Landlock forbids mounts.")
    if os.geteuid() == 0:
        line = "mkdir jail; cp --parents /bin/echo $(ldd /bin/echo | grep -o '/[^ ]*') jail"
        line += "; chroot jail /bin/echo inside"
    else:
        line = f"{needs('bwrap')} --ro-bind / / --dev /dev sh -c '/bin/echo inside'"
        line += "; unshare -rm bash -c 'mount -t tmpfs none /dev; /bin/true; exit'"
    assert sh(main, line) == "inside\n"

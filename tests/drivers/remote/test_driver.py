"""What is particular to remote sandboxes: disks, permissions, failures, and that none leaks."""

import asyncio
import os
import signal
import subprocess
import sys
import threading

import pytest

from forkback import ForkbackError, Permissions, Repo
from forkback.sandbox.remote import VENDORS
from tests.drivers.remote.cloud import Refused
from tests.support.files import sh, write
from tests.support.waiting import wait_until

every_vendor = pytest.mark.parametrize("vendor", VENDORS)


def refuse():
    raise Refused(400)


def only_machine(cloud):
    [machine] = cloud.machines.values()
    return machine


@every_vendor
def test_other_files_fork_and_revert_through_snapshots_that_gc_frees(repo, main, cloud):
    first = main.exec("echo one > /root/tool").commit
    [disk] = cloud.disks
    sh(main, "echo two > /root/tool")
    main.revert(first)
    assert sh(main, "cat /root/tool; touch in-workspace") == "one\n"
    assert (cloud.started_from, len(cloud.disks)) == (["", disk], 2)
    repo.gc(keep_days=0)
    assert list(cloud.disks) == [disk]


def test_a_merge_brings_the_other_side_s_disk(repo, main):
    side = repo.fork(main, "side")
    sh(side, "echo side > /root/tool")
    sh(main, "echo main > note")
    assert not repo.merge(side, main).notices
    assert sh(main, "cat /root/tool note") == "side\nmain\n"


def test_a_large_workspace_is_sent_once(repo, workspace, cloud):
    write(workspace, {"large": os.urandom(5 << 20), "caf\udce9": "", "src/empty": ""})
    main = repo.branch("main")
    digests = sh(main, "head -c 600000 /dev/urandom > made; cksum large made caf* src/empty")
    assert sh(repo.fork(main, "side"), "cksum large made caf* src/empty") == digests
    assert cloud.started_from == ["", *cloud.disks]
    assert not repo.fsck().problems


@every_vendor
def test_permissions_hold_or_are_refused(repo, workspace, cloud, monkeypatch):
    monkeypatch.setenv("NAMED", "passed")
    write(workspace, {"src/.env": "secret"})
    for wanted in ({"network": ["example.com"]}, {"read_only": ["src"]}, {"memory": "1G"}):
        with pytest.raises(ForkbackError, match="cannot enforce"):
            repo.branch("main", permissions=Permissions(**wanted))
    strict = Permissions(network="none", hidden=["src/.env"], env=["NAMED"])
    main = repo.branch("main", permissions=strict)
    assert sh(main, "ls -A src; echo $NAMED; rm -r src") == "app.py\npassed\n"
    assert (only_machine(cloud).offline, only_machine(cloud).idle_seconds) == (True, 1800)
    assert repo.apply(main).paths == ("src/app.py",)


@pytest.mark.parametrize("vendor", ["runloop"])
def test_never_parking_gives_the_longest_idle_time(main, cloud, monkeypatch):
    monkeypatch.setenv("FORKBACK_PARK_AFTER", "0")
    sh(main, "true")
    assert only_machine(cloud).idle_seconds == 24 * 3600


@every_vendor
def test_a_machine_that_the_vendor_ended_is_replaced(main, cloud):
    assert "not saved" in main.exec("echo kept > note; sleep 600 &").notices[0]
    cloud.end(*cloud.machines)
    done = main.exec("cat note")
    assert (done.output, "was ended by" in done.notices[0]) == ("kept\n", True)


def test_a_failed_snapshot_keeps_the_workspace_and_is_tried_again(repo, main, cloud):
    cloud.hooks["snapshot"] = refuse
    assert "not in this step" in main.exec("touch note /root/tool").notices[0]
    assert repo.apply(main).paths == ("note",)
    cloud.hooks.clear()
    repo.stop()
    assert sh(main, "ls /root") == "tool\n"


def test_a_branch_from_a_local_driver_goes_on_with_its_workspace(repo, workspace):
    with Repo.open(workspace, driver="linux") as local, local.branch("main") as main:
        sh(main, "echo local > note; sleep 600 &")
    done = repo.branch("main").exec("cat note")
    assert (done.output, "only the workspace" in done.notices[0]) == ("local\n", True)


def test_a_command_may_end_every_python(main):
    assert sh(main, "pkill python3; echo alive") == "alive\n"


@every_vendor
def test_it_works_inside_an_event_loop(repo, cloud):
    async def work():
        with repo.branch("main") as main:
            return sh(main, "echo hi")

    assert (asyncio.run(work()), cloud.machines) == ("hi\n", {})


@every_vendor
def test_an_error_while_it_starts_leaks_no_machine(vendor, main, cloud):
    cloud.hooks["run"] = refuse
    with pytest.raises(ForkbackError, match=f"A request to {vendor} failed"):
        main.exec("true")
    assert (cloud.started_from, cloud.machines) == ([""], {})


@every_vendor
def test_a_reply_that_the_vendor_cuts_arrives_whole(main):
    assert len(sh(main, "head -c 9000 /dev/urandom | base64 -w0")) == 12000


@pytest.mark.parametrize("vendor", ["daytona", "runloop"])
def test_a_busy_vendor_is_asked_again(main, cloud):
    def busy_once():
        del cloud.hooks["create"]
        raise Refused(503)

    cloud.hooks["create"] = busy_once
    assert sh(main, "echo up") == "up\n"


def test_a_machine_that_fails_to_start_is_ended(workspace, cloud, monkeypatch):
    monkeypatch.setenv("FORKBACK_REMOTE_IMAGE", "broken")
    cloud.disks["broken"] = None
    with Repo.open(workspace, driver="daytona") as repo:
        with pytest.raises(ForkbackError, match="SandboxTerminalStateError"):
            repo.branch("main").exec("true")
        assert (cloud.started_from, cloud.machines) == (["broken"], {})


def test_a_machine_that_could_not_be_ended_is_ended_at_the_close(workspace, cloud):
    with pytest.raises(ZeroDivisionError), Repo.open(workspace, driver="runloop") as repo:
        sh(repo.branch("main"), "true")
        cloud.hooks["end"] = refuse
        repo.stop()
        assert cloud.machines
        cloud.hooks.clear()
        raise ZeroDivisionError
    assert not cloud.machines


@every_vendor
def test_ctrl_c_while_the_vendor_makes_a_machine_leaks_none(main, cloud):
    def press_twice():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        wait_until(lambda: signal.getsignal(signal.SIGINT) is signal.default_int_handler)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    cloud.hooks["create"] = press_twice
    with pytest.raises(KeyboardInterrupt):
        main.exec("sleep 600")
    assert (cloud.started_from, cloud.machines) == ([""], {})


@pytest.mark.parametrize(
    ("vendor", "sign"),
    [("runloop", signal.SIGINT), *((name, signal.SIGKILL) for name in VENDORS)],
)
def test_no_machine_outlives_the_command_line(vendor, sign, workspace, cloud):
    with subprocess.Popen(
        [
            f"{os.path.dirname(sys.executable)}/forkback",
            "exec",
            "--",
            "sh",
            "-c",
            "echo; sleep 600",
        ],
        cwd=workspace,
        env=os.environ | {"FORKBACK_DRIVER": vendor},
        stdout=subprocess.PIPE,
    ) as command:
        assert (command.stdout.readline(), len(cloud.machines)) == (b"\n", 1)
        command.send_signal(sign)
    wait_until(lambda: not cloud.machines, 60)


@every_vendor
def test_a_missing_extra_is_named(vendor, main, monkeypatch):
    monkeypatch.delitem(sys.modules, f"forkback.sandbox.remote.{vendor}", raising=False)
    monkeypatch.setitem(sys.modules, vendor.replace("runloop", "runloop_api_client"), None)
    with pytest.raises(ForkbackError, match=rf"pip install 'forkback\[{vendor}\]'"):
        main.exec("true")


@every_vendor
def test_doctor_names_a_missing_key(vendor, cloud, cli, monkeypatch):
    for name in ("RUNLOOP_API_KEY", "DAYTONA_API_KEY", "MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET"):
        monkeypatch.delenv(name)
    report = cli("doctor", env={"FORKBACK_DRIVER": vendor}, status=1).stdout
    assert "needs a key" in report
    assert f"{vendor.upper()}_" in report

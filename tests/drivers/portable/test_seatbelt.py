"""The text of the macOS profile."""

import re
import subprocess
import sys

from forkback import Permissions
from forkback.sandbox.portable.paths import Paths
from forkback.sandbox.portable.policy import System, path_rules
from forkback.sandbox.portable.seatbelt import profile

STORES, WORKSPACE = "/Users/me/fb/stores", "/Users/me/app"
PATHS = Paths(WORKSPACE, f"{STORES}/app/cache/1", "/tmp/forkback-1")
STRING = r'"((?:[^"\\]|\\.)*)"'


def text_for(permissions, ports=None) -> str:
    return profile(
        path_rules(System(has_seatbelt=True), permissions, WORKSPACE, STORES, PATHS), ports
    )


def access(text: str, path: str) -> str:
    """As Seatbelt reads it: the last rule that matches wins."""
    verdicts = {}
    for verdict, what, top in re.findall(rf"\((\w+) file-(\w+)\* \(subpath {STRING}\)\)", text):
        if f"{path}/".startswith(re.sub(r"\\(.)", r"\1", top).rstrip("/") + "/"):
            verdicts[what[0]] = verdict == "allow"
    return "".join(letter for letter, allowed in verdicts.items() if allowed)


def test_paths(monkeypatch):
    monkeypatch.setenv("HOME", "/Users/me")
    odd = 'a") (allow default) ("\\'
    text = text_for(
        Permissions(read_only=[f"{WORKSPACE}/docs/api"], hidden=[f"{WORKSPACE}/{odd}", "/opt/x"])
    )
    expected = {
        "/usr/bin/git": "r",
        "/opt/x/y": "",
        "/Users/me/notes": "r",
        "/Users/me/.ssh/id": "",
        "/Users/me/Library/Keychains/login": "",
        f"{WORKSPACE}/README.md": "",
        f"{STORES}/app/store.sqlite": "",
        f"{STORES}/app/cache/2/files/app/README.md": "",
        f"{PATHS.files}/README.md": "rw",
        f"{PATHS.files}/docs/api/index": "r",
        f"{PATHS.files}/{odd}": "",
        f"{PATHS.temporary}/x": "rw",
    }
    assert {path: access(text, path) for path in expected} == expected
    assert f'(deny file-write-unlink (literal "{PATHS.files}/docs"))' in text
    code = re.sub(STRING, "", text)
    assert code.startswith("(version 1)\n")
    assert (code.count("(allow default)"), code.count("(")) == (1, code.count(")"))


def test_the_network_is_the_loopback_or_only_the_proxy():
    def allowed(text):
        before, _, after = text.partition("(deny network-outbound)")
        assert "network" not in before
        return re.findall(r'\(allow network-outbound \(remote ip "(.*)"', after)

    assert allowed(text_for(Permissions())) == ["localhost:*"]
    assert allowed(closed := text_for(Permissions(network="none"), {4000})) == ["localhost:4000"]
    assert "mDNSResponder" not in closed


def test_what_differs_on_macos():
    """The browsers and the variables are chosen when their modules are imported."""
    program = """if True:
        import sys, ctypes, msgspec; sys.platform = "darwin"
        from forkback.sandbox.portable.paths import Paths
        from forkback.trace.permissions import Permissions
        print(Permissions().access("/Users/me/Library/Application Support/Google/Chrome").name)
        print(Paths("/app", "/root", "/link").variables["DIRHELPER_USER_DIR_SUFFIX"])"""
    said = subprocess.check_output([sys.executable, "-c", program], env={"HOME": "/Users/me"})
    browser, suffix = said.decode().split()
    assert browser == "hidden"

    text = text_for(Permissions())
    assert '(allow process-exec (with no-sandbox) (literal "/bin/ps"))' in text
    scratch = re.compile("|".join(re.findall(r'\(regex #"(.*?)"\)', text)))
    folders = "/private/var/folders/ab/cdef"
    assert scratch.match(f"{folders}/C/{suffix}/clang/ModuleCache")
    assert scratch.match(f"{folders}/T/{suffix}")
    assert not scratch.match(f"{folders}/C/clang/ModuleCache")
    assert not scratch.match(f"{folders}/T/{suffix}-demo-1")

"""A small internet in network namespaces of its own, from which nothing leads to the real one."""

import ctypes
import functools
import multiprocessing
import os
import platform
import socket
import ssl
import struct
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from forkback.sandbox.libc import checked, forbid_new_privileges, libc
from forkback.sandbox.linux import kernel
from tests.support.programs import needs

PUBLIC, PRIVATE, PUBLIC_V6 = "203.0.113.10", "10.9.0.10", "2001:db8::10"
"""The addresses of the one machine outside."""
NETFILTER = 12
"""The netlink protocol of nftables."""
ZONE = {
    **dict.fromkeys(("web.test", "other.test", "proxy.test"), PUBLIC),
    **dict.fromkeys(("inner.test", "short.corp.test"), PRIVATE),
}
_ETC = {
    "resolv.conf": "nameserver 127.0.0.53\nsearch corp.test\n",
    "hosts": f"127.0.0.1 localhost\n::1 localhost\n{PRIVATE} listed.test\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}


def forked(test):
    """Run a function in a process of its own, which an `Internet` can move to its namespaces."""

    @functools.wraps(test)
    def run(*args, **named):
        needs("ip")
        process = multiprocessing.get_context("fork").Process(target=test, args=args, kwargs=named)
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        assert process.exitcode == 0, "it failed, as its standard error shows"

    return run


class Internet(ExitStack):
    """Makes this process a host whose only link leads to one machine, with a web server on port 80.

    Open a `Repo` only afterwards, so that its daemon starts on this host.
    """

    def __init__(self, folder: Path):
        super().__init__()
        assert multiprocessing.parent_process(), "use @forked"
        self.folder = folder
        self.lookups: list[str] = []
        """Each name that the host's name server was asked for."""
        self.requests: list[tuple[str, str | None]] = []
        """The line and the proxy login of each request."""
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        if not kernel.IS_ROOT:
            kernel.enter_user_namespace()
        kernel.unshare(kernel.NEW_MOUNT)
        kernel.stop_sharing_mounts()
        kernel.mount("run", "/run", "tmpfs", options="mode=755")  # It hides the real resolvers.
        for name, text in _ETC.items():
            self.replace(f"/etc/{name}", text)
        self._outside, self._host = _new_network(), _new_network()
        peer = f"/proc/self/fd/{self._outside}"
        self._configure("203.0.113.1", "10.9.0.1", "2001:db8::1", peer=peer)
        with self.outside():
            self._configure(PUBLIC, PRIVATE, PUBLIC_V6)
        name_server = socket.socket(type=socket.SOCK_DGRAM)
        name_server.bind(("127.0.0.53", 53))
        _in_thread(self._answer_queries, name_server)
        self.serve_web(80)

    @contextmanager
    def outside(self):
        """The sockets and processes that are made in this block are on the other machine."""
        checked(libc.setns(self._outside, kernel.NEW_NET), "entering a namespace")
        try:
            yield
        finally:
            checked(libc.setns(self._host, kernel.NEW_NET), "entering a namespace")

    def replace(self, path: str, text: str):
        """Change a file of the system, in this mount namespace only."""
        (copy := self.folder / Path(path).name).write_text(text)
        if (real := Path(path).resolve()).is_relative_to("/run"):
            real.parent.mkdir(parents=True, exist_ok=True)
            real.touch()
        kernel.mount(str(copy), str(real), flags=kernel.BIND)

    def serve_web(self, port: int, tls: ssl.SSLContext | None = None):
        """It also plays a proxy, which answers in place of every host."""
        with self.outside():
            server = _WebServer(("::", port), _Pages)
        server.requests = self.requests
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        _in_thread(server.serve_forever)

    def _configure(self, public, private, public_v6, peer=None):
        lines = [f"link add wire type veth peer name wire netns {peer}"] if peer else []
        lines += (f"address add {address}/24 dev wire" for address in (public, private))
        lines += [
            f"address add {public_v6}/64 dev wire nodad",
            "link set wire up",
            "link set lo up",
        ]
        subprocess.run(
            [needs("ip"), "-batch", "-"],
            input="\n".join(lines).encode(),
            pass_fds=[self._outside],
            preexec_fn=None if kernel.IS_ROOT else lambda: kernel.pass_on(kernel.ALL_CAPABILITIES),
            check=True,
        )

    def _answer_queries(self, server):
        while True:
            query, client = server.recvfrom(512)
            end, labels = 12, []
            while size := query[end]:
                labels.append(query[end + 1 : end + 1 + size].decode())
                end += 1 + size
            self.lookups.append(name := ".".join(labels))
            found = name in ZONE and query[end + 1 : end + 3] == b"\0\1"
            reply = struct.pack(">2sHHH4x", query, 0x8180 if name in ZONE else 0x8183, 1, found)
            reply += query[12 : end + 5]
            if found:
                reply += struct.pack(">HHHIH4s", 0xC00C, 1, 1, 0, 4, socket.inet_aton(ZONE[name]))
            server.sendto(reply, client)


class _WebServer(ThreadingHTTPServer):
    address_family = socket.AF_INET6
    request_queue_size = 256

    def server_bind(self):  # The usual one looks up the machine's own name.
        self.socket.bind(self.server_address)


class _Pages(BaseHTTPRequestHandler):
    """`/zeros/N` is N megabytes, and any other page is its host's name."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        megabytes = self.path.partition("/zeros/")[2]
        parts = [bytes(1 << 20)] * int(megabytes) if megabytes else [self.headers["Host"].encode()]
        self.send_response(200)
        self.send_header("Content-Length", str(sum(map(len, parts))))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.writelines(parts)

    def do_CONNECT(self):
        self.send_response(403 if self.path.startswith("other.test") else 200)
        self.end_headers()

    def log_request(self, *_):
        self.server.requests.append((self.requestline, self.headers["Proxy-Authorization"]))


def deny_netlink(protocol: int):
    """To this process and its children, the kernel now seems to lack a netlink protocol."""
    socket_call = {"x86_64": 41, "aarch64": 198}[platform.machine()]
    load, jump_if_equal, give = 0x20, 0x15, 0x06
    steps = [
        *((load, 0, 0, 0), (jump_if_equal, 0, 5, socket_call)),
        *((load, 0, 0, 16), (jump_if_equal, 0, 3, socket.AF_NETLINK)),
        *((load, 0, 0, 32), (jump_if_equal, 0, 1, protocol)),
        (give, 0, 0, 0x50000 | 93),  # Fail with EPROTONOSUPPORT.
        (give, 0, 0, 0x7FFF0000),  # Allow it.
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    forbid_new_privileges()
    checked(libc.prctl(22, ctypes.c_ulong(2), program), "setting a seccomp filter")


def _new_network() -> int:
    kernel.unshare(kernel.NEW_NET)
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _in_thread(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()

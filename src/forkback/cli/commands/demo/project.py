"""The small shop that the demo's agent works on, and the lines that its scripted model says."""

from typing import Any

FILES = {
    ".gitignore": "__pycache__/\n.port\n",
    "prices.py": '''\
CENTS = {"apple": 50, "pear": 80, "melon": 300}


def total(cart, percent_off=0):
    """What a cart costs, in cents."""
    cents = sum(CENTS[item] for item in cart)
    return cents - percent_off
''',
    "test_prices.py": """\
import unittest

from prices import total


class TestTotal(unittest.TestCase):
    def test_full_price(self):
        self.assertEqual(total(["apple", "pear"]), 130)

    def test_discount(self):
        self.assertEqual(total(["melon"], percent_off=10), 270)
""",
    "server.py": '''\
"""A dev server whose cart is only in its memory. It is ready when this command returns."""

import os
from pathlib import Path
from socketserver import StreamRequestHandler, TCPServer

cart = []


class Handler(StreamRequestHandler):
    def handle(self):
        words = self.rfile.readline().decode().split()
        cart[:] = [] if words == ["clear"] else cart + words
        self.wfile.write((", ".join(cart) or "nothing").encode())


server = TCPServer(("127.0.0.1", 0), Handler)
Path(".port").write_text(str(server.server_address[1]))
if os.fork() == 0:
    server.serve_forever()
''',
    "cart.py": '''\
"""Show the server's cart, after adding the items named or `clear`ing it."""

import socket
import sys
from pathlib import Path

with socket.create_connection(("127.0.0.1", int(Path(".port").read_text()))) as server:
    server.sendall(" ".join(sys.argv[1:]).encode() + b"\\n")
    print(server.makefile().read())
''',
}

SERVE = "python3 server.py && python3 cart.py apple pear"
TEST = "python3 -m unittest -q"
WRECK = "sed 's/- percent/* percent/' prices.py > prices.py; python3 cart.py clear"
FIX = {
    "file_path": "prices.py",
    "old_string": "cents - percent_off",
    "new_string": "cents * (100 - percent_off) // 100",
}


def _call(name: str, **args: str) -> dict[str, Any]:
    return {"tool_calls": [{"name": name, "args": args}]}


DIAGNOSIS = [
    _call("execute", command=TEST),
    _call("read_file", file_path="prices.py"),
    {"text": "total() takes the discount off in cents, not in percent."},
]
# A scripted model plays turn N after N turns on its branch, so both attempts start alike.
BLUNDER = [*DIAGNOSIS, _call("execute", command=WRECK), {"text": "Done."}]
REPAIR = [
    *DIAGNOSIS,
    _call("edit_file", **FIX),
    _call("execute", command=TEST),
    {"text": "The discount is now a percentage, and both tests pass."},
]

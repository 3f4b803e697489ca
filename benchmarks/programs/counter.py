"""An HTTP server with a count in memory, grown to a size. Usage: counter.py MEGABYTES [text]

Each request adds one and is told the count. The ballast is random bytes, which neither compress
nor repeat, or with `text` hexadecimal digits, which compress to half. It returns once it listens.
"""

import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

PORT = 8000
ASK = (
    r"""{ printf "GET / HTTP/1.0\r\n\r\n" >&3; mapfile -u 3; echo "${MAPFILE[-1]}"; } """
    f"3<>/dev/tcp/127.0.0.1/{PORT}"
)
"""A client that starts no program, so that the server is what gets timed."""


def memory(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


class Counter(BaseHTTPRequestHandler):
    count = 0

    def do_GET(self) -> None:
        Counter.count += 1
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(b"%d" % Counter.count)


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", PORT), Counter)
    ballast = []
    while memory("VmRSS") < int(sys.argv[1]) * 1e6:
        ballast.append(os.urandom(1 << 17).hex() if sys.argv[2:] else os.urandom(1 << 18))
    # What an uncompressed checkpoint of this process has to hold.
    print(memory("RssAnon"), flush=True)
    if os.fork():
        os._exit(0)
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    server.serve_forever()

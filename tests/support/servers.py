"""Small real servers whose only state is in their memory."""

from tests.support.files import sh

PYTHON_COUNTER = """
from http.server import BaseHTTPRequestHandler, HTTPServer

class Counter(BaseHTTPRequestHandler):
    count = 0

    def do_GET(self):
        Counter.count += self.path == "/add"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"%d" % Counter.count)

HTTPServer(("127.0.0.1", 8000), Counter).serve_forever()
"""


def when_listening(port: int) -> str:
    return (
        f"timeout 60 bash -c 'until : </dev/tcp/127.0.0.1/{port}; do sleep 0.02; done' 2>/dev/null"
    )


def start_counter(branch, workspace_file: str = "counter.py") -> None:
    """A server on port 8000 that counts the requests for /add."""
    sh(branch, f"cat > {workspace_file} <<'END'{PYTHON_COUNTER}END")
    sh(branch, f"echo began >> began.txt; python3 {workspace_file} & {when_listening(8000)}")


def count(branch, path: str = "") -> int:
    return int(sh(branch, f"curl -sS localhost:8000/{path}"))

"""An instant model on the loopback, speaking OpenAI's Chat Completions, streamed or not."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

_USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}


class ModelServer(ThreadingHTTPServer):
    """Asks for `add_one` `steps` times, then says "done"."""

    def __init__(self, steps: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.first_request: dict = {}
        self._numbers = iter(range(steps))

    def next_message(self) -> dict:
        number = next(self._numbers, None)
        if number is None:
            return {"role": "assistant", "content": "done"}
        function = {"name": "add_one", "arguments": json.dumps({"number": number})}
        call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
        return {"role": "assistant", "content": None, "tool_calls": [call]}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: ModelServer

    def do_POST(self) -> None:
        # Only the first request is parsed: the server's work must not dilute the clients'.
        request = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.first_request = self.server.first_request or json.loads(request)
        message = self.server.next_message()
        choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        reply = {"id": uuid4().hex, "created": 1, "model": "instant", "usage": _USAGE}
        if self.server.first_request.get("stream"):
            reply |= {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
            self._send("text/event-stream", f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n")
        else:
            reply |= {"object": "chat.completion", "choices": [choice | {"message": message}]}
            self._send("application/json", json.dumps(reply))

    def log_message(self, *_: object) -> None:
        """Forkback asks a local server for its context window, and this one has none to give."""

    def _send(self, kind: str, body: str) -> None:
        self.send_response_only(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


@contextmanager
def serving(steps: int) -> Iterator[ModelServer]:
    with ModelServer(steps) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()

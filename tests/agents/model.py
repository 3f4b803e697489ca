"""A scripted model on the loopback, which speaks the wire formats of the three agents."""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import NamedTuple

USAGE = {"input_tokens": 10, "output_tokens": 1}


class Call(NamedTuple):
    name: str
    args: dict
    namespace: str | None = None


class Request(NamedTuple):
    headers: str
    body: dict

    @property
    def messages(self):
        return self.body.get("messages") or self.body["input"]

    @property
    def text(self):
        return json.dumps(self.messages)


class Model(ThreadingHTTPServer):
    """Each request takes the next reply of the script, and waits if there is none yet.

    A reply is a text, a `Call`, or a list of calls to be made at once.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.replies = queue.SimpleQueue()
        self.numbers = count(1)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def script(self, *replies):
        for reply in replies:
            self.replies.put(reply)

    def abandon_waiting(self):
        """Let no request that is waiting now take a reply, as its agent is about to be ended."""
        self.replies = queue.SimpleQueue()

    def handle_error(self, request, client_address):
        pass  # Agents hang up when they are ended.


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        formats = {"messages": _anthropic, "responses": _responses, "completions": _chat}
        if not (events := formats.get(self.path.partition("?")[0].rpartition("/")[2])):
            self.send_error(404)
            return
        reply = "A title"  # Agents ask for one on the side, and offer no tools then.
        if body.get("tools"):
            replies = self.server.replies
            self.server.requests.append(Request(str(self.headers), body))
            reply = replies.get()
        calls = [] if isinstance(reply, str) else reply if isinstance(reply, list) else [reply]
        number = next(self.server.numbers)
        numbered = {f"call_{number}_{index}": call for index, call in enumerate(calls)}
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in events(body["model"], f"reply_{number}", "" if calls else reply, numbered):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())


def _anthropic(model, name, text, calls):
    message = {"id": name, "type": "message", "role": "assistant", "model": model}
    yield {"type": "message_start", "message": message | {"content": [], "usage": USAGE}}
    blocks = [
        (
            {"type": "tool_use", "id": key, "name": call.name, "input": {}},
            {"type": "input_json_delta", "partial_json": json.dumps(call.args)},
        )
        for key, call in calls.items()
    ] or [({"type": "text", "text": ""}, {"type": "text_delta", "text": text})]
    for index, (block, delta) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": "tool_use" if calls else "end_turn"}
    yield {"type": "message_delta", "delta": stop, "usage": USAGE}
    yield {"type": "message_stop"}


def _responses(model, name, text, calls):
    yield {"type": "response.created", "response": {"id": name}}
    said = [{"type": "output_text", "text": text}]
    items = [
        {"type": "function_call", "call_id": key, "name": call.name, "namespace": call.namespace}
        | {"arguments": json.dumps(call.args)}
        for key, call in calls.items()
    ] or [{"type": "message", "role": "assistant", "id": f"msg_{name}", "content": said}]
    for item in items:
        yield {"type": "response.output_item.done", "item": item}
    usage = USAGE | {"total_tokens": sum(USAGE.values())}
    yield {"type": "response.completed", "response": {"id": name, "usage": usage}}


def _chat(model, name, text, calls):
    listed = [
        {"index": index, "id": key, "type": "function"}
        | {"function": {"name": call.name, "arguments": json.dumps(call.args)}}
        for index, (key, call) in enumerate(calls.items())
    ]
    delta = {"role": "assistant"} | ({"tool_calls": listed} if calls else {"content": text})
    yield {"id": name, "choices": [{"index": 0, "delta": delta}]}
    finish = "tool_calls" if calls else "stop"
    yield {"id": name, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}

"""A scripted model on the loopback, which speaks the wire formats of the three agents.

It is also a proxy that answers in place of every host, so that it can renew their logins.
"""

import json
import queue
import ssl
import subprocess
import threading
import time
from base64 import urlsafe_b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import NamedTuple
from urllib.parse import parse_qsl

USAGE = {"input_tokens": 10, "output_tokens": 1}
VENDORS = ("api.anthropic.com", "platform.claude.com", "auth.openai.com", "chatgpt.com")


class Tokens(NamedTuple):
    access: str
    refresh: str


def tokens(number, lifetime):
    """Made-up tokens. Codex reads the expiry from the access token itself."""
    account = {"chatgpt_account_id": "made-up", "chatgpt_plan_type": "plus"}
    claims = {
        "n": number,
        "exp": int(time.time() + lifetime),
        "https://api.openai.com/auth": account,
    }
    parts = (urlsafe_b64encode(json.dumps(each).encode()) for each in ({"alg": "none"}, claims, ""))
    return Tokens(b".".join(parts).decode().replace("=", ""), f"made-up-refresh-token-{number}")


class Call(NamedTuple):
    name: str
    args: dict
    namespace: str | None = None


class Request(NamedTuple):
    headers: str
    body: dict
    time: float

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
        self.issued = []
        """Every pair of tokens so far. Only the last can be renewed."""
        self.before_renewal = lambda: None
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def script(self, *replies):
        for reply in replies:
            self.replies.put(reply)

    def issue(self, lifetime=30 * 86400):
        self.issued.append(tokens(len(self.issued), lifetime))
        return self.issued[-1]

    def pose_as_vendors(self, folder):
        """Return the variables with which an agent sends its vendor's requests here."""
        make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        names = ",".join(f"DNS:{name}" for name in VENDORS)
        for options in (
            "-subj /CN=authority -keyout authority.key -out authority.pem",
            "-subj /CN=vendors -keyout key.pem -out own.pem -CA authority.pem -CAkey authority.key "
            f"-addext basicConstraints=CA:FALSE -addext subjectAltName={names}",
        ):
            subprocess.run(f"{make} {options}".split(), cwd=folder, check=True, capture_output=True)
        self.tls.load_cert_chain(folder / "own.pem", folder / "key.pem")
        trust = dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), f"{folder}/authority.pem")
        return trust | {"HTTPS_PROXY": self.url}

    def abandon_waiting(self):
        """Let no request that is waiting now take a reply, as its agent is about to be ended."""
        self.replies = queue.SimpleQueue()

    def handle_error(self, request, client_address):
        pass  # Agents hang up when they are ended.


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        with self.server.tls.wrap_socket(self.connection, server_side=True) as inner:
            _Handler(inner, self.client_address, self.server)

    def do_GET(self):
        if self.path.endswith("/accounts/check"):  # Codex asks where its account is served.
            routes = ("workspace_backend_origin", "account_routing_override")
            self._send({"accounts": [{"id": "made-up"} | dict.fromkeys(routes, "NO_CONSTRAINT")]})
        else:
            self.send_error(426 if "Upgrade" in self.headers else 404)

    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path.endswith("/oauth/token"):
            self._renew(json.loads(text) if text.startswith("{") else dict(parse_qsl(text)))
        else:
            self._reply(json.loads(text))

    def _renew(self, form):
        if form["refresh_token"] != self.server.issued[-1].refresh:
            self.send_error(400, "invalid_grant")
            return
        self.server.before_renewal()
        access, refresh = self.server.issue()
        granted = {"expires_in": 86400, "scope": form.get("scope", "")}
        self._send({"access_token": access, "refresh_token": refresh} | granted)

    def _send(self, value):
        body = json.dumps(value)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def _reply(self, body):
        formats = {"messages": _anthropic, "responses": _responses, "completions": _chat}
        if not (events := formats.get(self.path.partition("?")[0].rpartition("/")[2])):
            self.send_error(404)
            return
        reply = "A title"  # Agents ask for one on the side, and offer no tools then.
        if body.get("tools"):
            replies = self.server.replies
            self.server.requests.append(Request(str(self.headers), body, time.perf_counter()))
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
    yield {"type": "response.created", "response": {"id": name, "model": model, "created_at": 0}}
    said = [{"type": "output_text", "text": text}]
    items = [
        {"type": "function_call", "call_id": key, "name": call.name, "namespace": call.namespace}
        | {"arguments": json.dumps(call.args)}
        for key, call in calls.items()
    ] or [{"type": "message", "role": "assistant", "id": f"msg_{name}", "content": said}]
    for index, item in enumerate(items):
        item = {"id": f"fc_{name}_{index}", "status": "completed"} | item
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        if not calls:
            yield {"type": "response.output_text.delta", "item_id": item["id"], "delta": text}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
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

"""A loopback server that speaks each provider's wire format, and answers as it is told to.

It refuses what the real one would. A test fails if that happens, unless it takes the refusals.
"""

import json
import ssl
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

from tests.models import rules, streams
from tests.models.streams import CLOSING, Reply, signature_of

MODELS = {
    "anthropic": "anthropic:claude-sonnet-4-6",
    "responses": "openai:gpt-5.6-terra",
    "chat": "openai-chat:gpt-4.1",
    "google": "google:gemini-3.8-flash",
}
"""One for each of the wire formats that most providers use."""
ALL_MODELS = MODELS | {
    "bedrock": "bedrock:us.anthropic.claude-sonnet-4-6",
    "openrouter": "openrouter:anthropic/claude-sonnet-4.6",
    "azure": "azure:gpt-4.1",
    "vertex": "google-cloud:gemini-3.8-flash",
    "claude on vertex": "anthropic-vertex:claude-sonnet-4-6",
    "local": "vllm:mistral-small",
}
_WIRES = {
    "/messages": "anthropic",
    ":streamRawPredict": "anthropic",
    "/chat/completions": "chat",
    "/responses": "responses",
    ":streamGenerateContent": "google",
    "/converse": "bedrock",
    "/v2/chat": "cohere",
    "/interactions": "interactions",
}
_BEDROCK_ERRORS = {400: "ValidationException", 429: "ThrottlingException"}


@dataclass
class Failure:
    status: int
    message: str = "It went wrong"
    code: str = "error"
    headers: dict[str, str] = field(default_factory=dict)


class FakeProvider(ThreadingHTTPServer):
    """Answers with `replies` in order, or with a function of the request's body."""

    daemon_threads = True

    def __init__(self, answer: Callable[[dict], Reply | Failure] | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies: list[Reply | Failure] = []
        self.answer = answer or (lambda body: self.replies.pop(0) if self.replies else Reply("ok"))
        self.requests: list[dict] = []
        self.headers: list[dict[str, str]] = []
        self.paths: list[str] = []
        self.refusals: list[str] = []
        self.signed: set[tuple[str, int]] = set()
        self.pages: dict[str, dict] = {}
        """What the server says at its other paths, such as those that tell of its models."""
        self.closing = threading.Event()
        self.numbers = count()
        self._tls: ssl.SSLContext | None = None
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self) -> "FakeProvider":
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()
        assert not self.refusals, f"A real provider would have refused: {self.refusals}"

    def take_refusals(self) -> list[str]:
        taken, self.refusals = self.refusals, []
        return taken

    def handle_error(self, request, client_address) -> None:
        """Clients hang up on purpose in these tests, but any other error is the server's own."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)

    def use_tls(self, certificate: Path) -> None:
        """The file holds the key too."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        self._tls, self.url = context, self.url.replace("http:", "https:")

    def finish_request(self, request, client_address) -> None:
        with self._tls.wrap_socket(request, server_side=True) if self._tls else request as stream:
            super().finish_request(stream, client_address)

    def direct_here(self, monkeypatch) -> None:
        for name, value in self.environment().items():
            monkeypatch.setenv(name, value)

    def environment(self, key: str = "test-key") -> dict[str, str]:
        """The variables that send every provider here, and keep its SDK from looking elsewhere."""
        keys = ("ANTHROPIC", "OPENAI", "GOOGLE", "OPENROUTER", "AZURE_OPENAI")
        return {
            "ANTHROPIC_BASE_URL": self.url,
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "OLLAMA_HOST": self.url,
            "VLLM_BASE_URL": f"{self.url}/v1",
            "OPENROUTER_BASE_URL": f"{self.url}/api/v1",
            "AZURE_OPENAI_ENDPOINT": self.url,
            "OPENAI_API_VERSION": "2025-04-01-preview",
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": self.url,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": "made-up",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "GOOGLE_VERTEX_BASE_URL": self.url,
            "ANTHROPIC_VERTEX_BASE_URL": self.url,
            "ANTHROPIC_VERTEX_PROJECT_ID": "project",
            "CLOUD_ML_REGION": "global",
            "NO_GCE_CHECK": "true",
            **{f"{name}_API_KEY": key for name in keys},
        }


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FakeProvider

    def log_message(self, *_) -> None:
        pass

    def do_GET(self) -> None:
        page = self.server.pages.get(self.path.partition("?")[0])
        self._send(404 if page is None else 200, page or {"error": "Not found"})

    def do_POST(self) -> None:
        server, data = self.server, self.rfile.read(int(self.headers["content-length"]))
        wire = next((name for mark, name in _WIRES.items() if mark in self.path), None)
        if not wire:
            return self.do_GET()
        server.requests.append(body := json.loads(data))
        server.paths.append(self.path)
        server.headers.append({name.lower(): value for name, value in self.headers.items()})
        if too_large := rules.too_large(self.path, len(data)):
            server.refusals.append(too_large[1])
            return self._fail(Failure(*too_large, "request_too_large"), wire)
        check = getattr(rules, wire)
        if fault := next(check(body, server.signed) if wire == "anthropic" else check(body), None):
            server.refusals.append(fault)
            code = "INVALID_ARGUMENT" if wire == "google" else "invalid_request_error"
            return self._fail(Failure(400, fault, code), wire)
        answer = server.answer(body)
        if isinstance(answer, Failure):
            return self._fail(answer, wire)
        if wire == "anthropic" and answer.thinking:
            server.signed.add((signature_of(answer.thinking), rules.claude_prefixes(body)[-1]))
        if self.path.endswith("/converse"):
            return self._send(200, streams.bedrock_at_once(answer, next(server.numbers)))
        named_in_path = self.path.rpartition("/")[2].partition(":")[0]
        return self._stream(answer, wire, body.get("model") or named_in_path)

    def _fail(self, failure: Failure, wire: str) -> None:
        error = {"message": failure.message, "type": failure.code, "code": failure.code}
        if wire == "google":
            error = {"message": failure.message, "status": failure.code, "code": failure.status}
        if wire == "bedrock":
            kind = _BEDROCK_ERRORS.get(failure.status, "InternalServerException")
            self._send(failure.status, {"message": failure.message}, {"x-amzn-errortype": kind})
        else:
            self._send(failure.status, {"type": "error", "error": error}, failure.headers)

    def _send(self, status: int, body: dict, headers: dict | None = None) -> None:
        data = json.dumps(body).encode()
        self._begin(status, "application/json", {"content-length": len(data), **(headers or {})})
        self.wfile.write(data)

    def _stream(self, reply: Reply, wire: str, model: str) -> None:
        if reply.wait_for:
            reply.wait_for.wait(30)
        events = list(getattr(streams, wire)(reply, model, next(self.server.numbers)))
        sent = events[: events.index(CLOSING)] if reply.cut else events
        frame = streams.as_aws_event if wire == "bedrock" else streams.as_sse
        self._begin(200, "text/event-stream", {"transfer-encoding": "chunked"})
        pings = {"anthropic": streams.as_sse({"type": "ping"}), "google": b"\n"}
        for _ in range(reply.pings):
            self._write_chunk(pings.get(wire, b": still thinking\n\n"))
            self.server.closing.wait(streams.PING_INTERVAL)
        if data := b"".join(frame(event) for event in sent if event is not CLOSING):
            self._write_chunk(data)
        if reply.cut == "silent":
            self.server.closing.wait(30)
        if reply.cut in (None, "cleanly"):
            self._write_chunk(b"")
        else:
            self.close_connection = True

    def _write_chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def _begin(self, status: int, content_type: str, headers: dict) -> None:
        self.send_response(status)
        for name, value in {"content-type": content_type, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

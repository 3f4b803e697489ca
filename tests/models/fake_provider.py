"""A loopback server that speaks each provider's wire format, and answers as it is told to."""

import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

MODELS = {
    "anthropic": "anthropic:claude-sonnet-4-6",
    "responses": "openai:gpt-5.6-terra",
    "chat": "openai-chat:gpt-4.1",
    "google": "google:gemini-3.8-flash",
}
INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 1000, 600, 50


@dataclass
class Reply:
    """A streamed answer. `calls` holds pairs of a tool's name and its arguments as JSON text."""

    text: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)
    thinking: str = ""
    """Sent with the signature `signature_of(thinking)`."""
    cut: str | None = None
    """Stop before the closing events: "abruptly", "cleanly", or by going "silent"."""
    item_ids: bool = True
    """Without them, a Responses stream names its calls as llama.cpp does."""
    wait_for: threading.Event | None = None
    prompt_ids: list[int] | None = None
    """With these, Chat Completions gives token ids as vLLM does, and both of OpenAI's APIs score
    the two halves of the text."""
    too_long: bool = False


@dataclass
class Failure:
    status: int
    message: str = "It went wrong"
    code: str = "error"
    headers: dict[str, str] = field(default_factory=dict)


def signature_of(thinking: str) -> str:
    """Valid base64, as Google's must be."""
    return thinking.encode().hex() * 2


class FakeProvider(ThreadingHTTPServer):
    """Answers with `replies` in order, or with a function of the request's body."""

    daemon_threads = True

    def __init__(self, answer: Callable[[dict], Reply | Failure] | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies: list[Reply | Failure] = []
        self.answer = answer or (lambda body: self.replies.pop(0) if self.replies else Reply("ok"))
        self.requests: list[dict] = []
        self.headers: list[dict[str, str]] = []
        self.closing = threading.Event()
        self.numbers = count()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self) -> "FakeProvider":
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address) -> None:
        """Clients hang up on purpose in these tests."""

    def environment(self, key: str = "test-key") -> dict[str, str]:
        """The variables that send every provider here."""
        return {
            "ANTHROPIC_BASE_URL": self.url,
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "OLLAMA_HOST": self.url,
            **dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GOOGLE_API_KEY"), key),
        }


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FakeProvider

    def log_message(self, *_) -> None:
        pass

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body)
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        answer = self.server.answer(body)
        if isinstance(answer, Failure):
            self._fail(answer)
        else:
            self._stream(answer, body.get("model", "gemini-3.8-flash"))

    def _fail(self, failure: Failure) -> None:
        error = {"message": failure.message, "type": failure.code, "code": failure.code}
        if "GenerateContent" in self.path:
            error = {"message": failure.message, "status": failure.code, "code": failure.status}
        data = json.dumps({"type": "error", "error": error}).encode()
        self._begin(
            failure.status, "application/json", {"content-length": len(data)} | failure.headers
        )
        self.wfile.write(data)

    def _stream(self, reply: Reply, model: str) -> None:
        if reply.wait_for:
            reply.wait_for.wait(30)
        events_of = next(found for mark, found in _FORMATS.items() if mark in self.path)
        events = list(events_of(reply, model, next(self.server.numbers)))
        sent = events[: events.index(_CLOSING)] if reply.cut else events
        data = b"".join(_frame(event) for event in sent if event is not _CLOSING)
        self._begin(200, "text/event-stream", {"transfer-encoding": "chunked"})
        if data:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        if reply.cut == "silent":
            self.server.closing.wait(30)
        if reply.cut in (None, "cleanly"):
            self.wfile.write(b"0\r\n\r\n")
        else:
            self.close_connection = True

    def _begin(self, status: int, content_type: str, headers: dict) -> None:
        self.send_response(status)
        for name, value in {"content-type": content_type, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()


_CLOSING: dict = {"closing": True}
"""Stands in a stream where a cut one ends."""


def _frame(event: dict | str) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _halves(text: str) -> list[str]:
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def _anthropic(reply: Reply, model: str, number: int) -> Iterator[dict]:
    usage = {"input_tokens": INPUT_TOKENS - CACHED_TOKENS, "cache_read_input_tokens": CACHED_TOKENS}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": model}
    usage["output_tokens"] = 1
    yield {"type": "message_start", "message": message | {"content": [], "usage": usage}}
    blocks = []
    if reply.thinking:
        deltas = [
            {"type": "thinking_delta", "thinking": reply.thinking},
            {"type": "signature_delta", "signature": signature_of(reply.thinking)},
        ]
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
        blocks.append(({"type": "redacted_thinking", "data": "redacted-bytes"}, []))
    if reply.text:
        deltas = [{"type": "text_delta", "text": half} for half in _halves(reply.text)]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for index, (name, args) in enumerate(reply.calls):
        block = {"type": "tool_use", "id": f"toolu_{number}_{index}", "name": name, "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(args)]
        blocks.append((block, deltas))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield _CLOSING
    stop = {"stop_reason": "tool_use" if reply.calls else "end_turn"}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": OUTPUT_TOKENS}}
    yield {"type": "message_stop"}


def _score(token: str) -> dict:
    return {"token": token, "logprob": -len(token) / 4, "bytes": None, "top_logprobs": []}


def _chat(reply: Reply, model: str, number: int) -> Iterator[dict | str]:
    head = {"id": f"chat_{number}", "object": "chat.completion.chunk", "created": 1, "model": model}

    def chunk(finish: str | None = None, **delta) -> dict:
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield chunk(role="assistant") | {"prompt_token_ids": reply.prompt_ids}
    if reply.thinking:
        yield chunk(reasoning_content=reply.thinking)
    for half in _halves(reply.text):
        event = chunk(content=half)
        if reply.prompt_ids:
            event["choices"][0] |= {
                "token_ids": [len(half)],
                "logprobs": {"content": [_score(half)]},
            }
        yield event
    for index, (name, args) in enumerate(reply.calls):
        call = {"index": index, "id": f"call_{number}_{index}", "type": "function"}
        yield chunk(tool_calls=[call | {"function": {"name": name, "arguments": ""}}])
        for half in _halves(args):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": half}}])
    yield _CLOSING
    yield chunk("length" if reply.too_long else "tool_calls" if reply.calls else "stop")
    usage = {
        "prompt_tokens": INPUT_TOKENS,
        "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
        "completion_tokens": OUTPUT_TOKENS,
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    }
    yield head | {"choices": [], "usage": usage}
    yield "[DONE]"


def _responses(reply: Reply, model: str, number: int) -> Iterator[dict]:
    sequence = count()

    def event(kind: str, **fields) -> dict:
        return {"type": f"response.{kind}", "sequence_number": next(sequence), **fields}

    head = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": model}
    yield event("created", response=head | {"status": "in_progress", "output": []})
    items = []  # Each as it starts, the name and text of its deltas, and what it gains by its end.
    if reply.thinking:
        item = {"type": "reasoning", "id": f"rs_{number}", "summary": []}
        items.append((item, "", "", {"encrypted_content": signature_of(reply.thinking)}))
    if reply.text:
        item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": []}
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        items.append((item, "output_text", reply.text, {"content": content}))
    for index, (name, args) in enumerate(reply.calls):
        ids = {"id": f"fc_{number}_{index}", "call_id": f"call_{number}_{index}"}
        item = {"type": "function_call", "name": name, "arguments": "", **ids}
        if not reply.item_ids:
            del item["id"]
        items.append((item, "function_call_arguments", args, {"arguments": args}))
    output = [item | end | {"status": "completed"} for item, _, _, end in items]
    for index, (item, kind, text, _) in enumerate(items):
        yield event("output_item.added", output_index=index, item=item)
        place = {"output_index": index, "content_index": 0}
        place["item_id"] = item.get("id") or item["call_id"]
        for half in _halves(text):
            yield event(f"{kind}.delta", delta=half, **place)
        if kind == "output_text" and reply.prompt_ids:
            yield event(f"{kind}.done", text=text, logprobs=[*map(_score, _halves(text))], **place)
        yield event("output_item.done", output_index=index, item=output[index])
    yield _CLOSING
    usage = {
        "input_tokens": INPUT_TOKENS,
        "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
        "output_tokens": OUTPUT_TOKENS,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    }
    yield event(
        "completed", response=head | {"status": "completed", "output": output, "usage": usage}
    )


def _google(reply: Reply, model: str, number: int) -> Iterator[dict]:
    def chunk(part: dict, **candidate) -> dict:
        content = {"content": {"role": "model", "parts": [part]}, **candidate}
        return {"candidates": [content], "modelVersion": model, "responseId": f"r{number}"}

    parts = [{"text": half} for half in _halves(reply.text)]
    parts += [{"functionCall": {"name": n, "args": json.loads(args)}} for n, args in reply.calls]
    if reply.thinking:
        parts[-1]["thoughtSignature"] = signature_of(reply.thinking)
    yield from map(chunk, parts)
    yield _CLOSING
    usage = {
        "promptTokenCount": INPUT_TOKENS,
        "cachedContentTokenCount": CACHED_TOKENS,
        "candidatesTokenCount": OUTPUT_TOKENS,
    }
    yield chunk({"text": ""}, finishReason="STOP") | {"usageMetadata": usage}


_FORMATS = {
    "/messages": _anthropic,
    "/chat/completions": _chat,
    "/responses": _responses,
    ":streamGenerateContent": _google,
}

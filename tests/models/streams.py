"""One reply, as the stream of events that each wire format makes of it."""

import json
import struct
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 1000, 600, 50
PING_INTERVAL = 0.05
STOP_REASONS = {
    "length": {
        "anthropic": "max_tokens",
        "bedrock": "max_tokens",
        "chat": "length",
        "cohere": "MAX_TOKENS",
        "interactions": "incomplete",
        "google": "MAX_TOKENS",
        "responses": "max_output_tokens",
    },
    "refusal": {
        "anthropic": "refusal",
        "bedrock": "guardrail_intervened",
        "chat": "content_filter",
        "google": "SAFETY",
        "responses": "content_filter",
    },
    "malformed": {"bedrock": "malformed_tool_use", "google": "MALFORMED_FUNCTION_CALL"},
    "window": dict.fromkeys(("anthropic", "bedrock"), "model_context_window_exceeded"),
    "pause": {"anthropic": "pause_turn"},
}


@dataclass
class Reply:
    """A streamed answer. `calls` holds pairs of a tool's name and its arguments as JSON text."""

    text: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)
    thinking: str = ""
    """Sent with the signature `signature_of(thinking)`."""
    thinking_in: str = "reasoning_content"
    """The field that has it on Chat Completions."""
    cut: str | None = None
    """Stop before the closing events: "abruptly", "cleanly", or by going "silent"."""
    item_ids: bool = True
    """Without them, a Responses stream names its calls as llama.cpp does."""
    wait_for: threading.Event | None = None
    prompt_ids: list[int] | None = None
    """With these, Chat Completions gives token ids as vLLM does, and both of OpenAI's APIs score
    the two halves of the text."""
    stop: str | None = None
    """Why it ends early: one of `STOP_REASONS`, or a provider's own word."""
    pings: int = 0
    """How many pings come first, one in each `PING_INTERVAL`."""
    pieces: list[dict] | None = None
    """The pieces of its calls on Chat Completions, for a server that has its own way."""
    search: str | None = None
    """Claude's own web search: "whole", or the "call" before a pause and the "result" after."""

    def reason(self, wire: str) -> str | None:
        return STOP_REASONS[self.stop][wire] if self.stop in STOP_REASONS else self.stop


def signature_of(thinking: str) -> str:
    """Valid base64, as Google's must be."""
    return thinking.encode().hex() * 2


CLOSING: dict = {"closing": True}
"""Stands in a stream where a cut one ends."""


def as_sse(event: dict | str) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _halves(text: str) -> list[str]:
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def anthropic(reply: Reply, model: str, number: int) -> Iterator[dict]:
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
    if reply.search in ("call", "whole"):
        block = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
        blocks.append((block, [{"type": "input_json_delta", "partial_json": '{"query": "q"}'}]))
    if reply.search in ("result", "whole"):
        page = {"url": "https://example.com", "title": "Example", "encrypted_content": "sealed"}
        block = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1"}
        blocks.append((block | {"content": [{"type": "web_search_result", **page}]}, []))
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
    yield CLOSING
    stop = {"stop_reason": reply.reason("anthropic") or ("tool_use" if reply.calls else "end_turn")}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": OUTPUT_TOKENS}}
    yield {"type": "message_stop"}


def _score(token: str) -> dict:
    return {"token": token, "logprob": -len(token) / 4, "bytes": None, "top_logprobs": []}


def chat(reply: Reply, model: str, number: int) -> Iterator[dict | str]:
    head = {"id": f"chat_{number}", "object": "chat.completion.chunk", "created": 1, "model": model}

    def chunk(finish: str | None = None, **delta) -> dict:
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield chunk(role="assistant") | {"prompt_token_ids": reply.prompt_ids}
    if reply.thinking and "claude" in model:  # This is OpenRouter's form.
        detail = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
        yield chunk(reasoning_details=[detail | {"text": reply.thinking}])
        yield chunk(reasoning_details=[detail | {"signature": signature_of(reply.thinking)}])
    elif reply.thinking:
        pieces = [reply.thinking]
        if reply.thinking_in == "content":
            pieces = ["<think>", reply.thinking, "</think>"]
        yield from (chunk(**{reply.thinking_in: piece}) for piece in pieces)
    for half in _halves(reply.text):
        event = chunk(content=half)
        if reply.prompt_ids:
            event["choices"][0] |= {
                "token_ids": [len(half)],
                "logprobs": {"content": [_score(half)]},
            }
        yield event
    for index, (name, args) in enumerate(reply.calls):
        call_id = f"{number:06}{index:03}" if "mistral" in model else f"call_{number}_{index}"
        call = {"index": index, "id": call_id, "type": "function"}
        yield chunk(tool_calls=[call | {"function": {"name": name, "arguments": ""}}])
        for half in _halves(args):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": half}}])
    yield from (chunk(tool_calls=[piece]) for piece in reply.pieces or ())
    yield CLOSING
    yield chunk(reply.reason("chat") or ("tool_calls" if reply.calls else "stop"))
    usage = {
        "prompt_tokens": INPUT_TOKENS,
        "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
        "completion_tokens": OUTPUT_TOKENS,
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    }
    yield head | {"choices": [], "usage": usage, "x_groq": {"usage": usage}}
    yield "[DONE]"


def responses(reply: Reply, model: str, number: int) -> Iterator[dict]:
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
    yield CLOSING
    usage = {
        "input_tokens": INPUT_TOKENS,
        "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
        "output_tokens": OUTPUT_TOKENS,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    }
    status = "incomplete" if reply.stop else "completed"
    head["incomplete_details"] = reply.stop and {"reason": reply.reason("responses")}
    yield event(status, response=head | {"status": status, "output": output, "usage": usage})


def google(reply: Reply, model: str, number: int) -> Iterator[dict]:
    def chunk(part: dict, **candidate) -> dict:
        content = {"content": {"role": "model", "parts": [part]}, **candidate}
        return {"candidates": [content], "modelVersion": model, "responseId": f"r{number}"}

    parts = [{"text": half} for half in _halves(reply.text)]
    parts += [{"functionCall": {"name": n, "args": json.loads(args)}} for n, args in reply.calls]
    if reply.thinking:
        parts = parts or [{"text": reply.thinking, "thought": True}]
        parts[-(len(reply.calls) or 1)]["thoughtSignature"] = signature_of(reply.thinking)
    yield from map(chunk, parts)
    yield CLOSING
    usage = {
        "promptTokenCount": INPUT_TOKENS,
        "cachedContentTokenCount": CACHED_TOKENS,
        "candidatesTokenCount": OUTPUT_TOKENS,
    }
    yield chunk({"text": ""}, finishReason=reply.reason("google") or "STOP") | {
        "usageMetadata": usage
    }


def bedrock(reply: Reply, model: str, number: int) -> Iterator[dict]:
    yield {"messageStart": {"role": "assistant"}}
    blocks = []
    if reply.thinking:
        halves = {"text": reply.thinking}, {"signature": signature_of(reply.thinking)}
        blocks.append((None, [{"reasoningContent": half} for half in halves]))
    if reply.text:
        blocks.append((None, [{"text": half} for half in _halves(reply.text)]))
    for index, (name, args) in enumerate(reply.calls):
        start = {"toolUse": {"toolUseId": f"tooluse_{number}_{index}", "name": name}}
        blocks.append((start, [{"toolUse": {"input": half}} for half in _halves(args)]))
    for index, (start, deltas) in enumerate(blocks):
        place = {"contentBlockIndex": index}
        if start:
            yield {"contentBlockStart": {"start": start, **place}}
        yield from ({"contentBlockDelta": {"delta": delta, **place}} for delta in deltas)
        yield {"contentBlockStop": place}
    yield CLOSING
    usual = "tool_use" if reply.calls else "end_turn"
    yield {"messageStop": {"stopReason": reply.reason("bedrock") or usual}}
    usage = {"inputTokens": INPUT_TOKENS - CACHED_TOKENS, "cacheReadInputTokens": CACHED_TOKENS}
    usage |= {"outputTokens": OUTPUT_TOKENS, "totalTokens": INPUT_TOKENS + OUTPUT_TOKENS}
    yield {"metadata": {"usage": usage, "metrics": {"latencyMs": 1}}}


def bedrock_at_once(reply: Reply, number: int) -> dict:
    """The whole response of a call of Converse that does not stream."""
    thought = {"text": reply.thinking, "signature": signature_of(reply.thinking)}
    content = [{"reasoningContent": {"reasoningText": thought}}] if reply.thinking else []
    content += [{"text": reply.text}] if reply.text else []
    for index, (name, args) in enumerate(reply.calls):
        call = {"toolUseId": f"tooluse_{number}_{index}", "name": name, "input": json.loads(args)}
        content.append({"toolUse": call})
    *_, stop, metadata = bedrock(reply, "", number)
    message = {"role": "assistant", "content": content}
    return {"output": {"message": message}} | stop["messageStop"] | metadata["metadata"]


def cohere(reply: Reply, model: str, number: int) -> Iterator[dict]:
    def event(kind: str, index: int = 0, **message) -> dict:
        return {"type": kind, "index": index, "delta": {"message": message}}

    yield event("message-start", role="assistant") | {"id": f"chat_{number}"}
    if reply.thinking:
        yield event("tool-plan-delta", tool_plan=reply.thinking)
    yield from (event("content-delta", content={"text": half}) for half in _halves(reply.text))
    for index, (name, args) in enumerate(reply.calls):
        function = {"name": name, "arguments": ""}
        call = {"id": f"{name}_{number}_{index}", "type": "function", "function": function}
        yield event("tool-call-start", index, tool_calls=call)
        for half in _halves(args):
            yield event("tool-call-delta", index, tool_calls={"function": {"arguments": half}})
    yield CLOSING
    tokens = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    reason = reply.reason("cohere") or ("TOOL_CALL" if reply.calls else "COMPLETE")
    yield {"type": "message-end", "delta": {"finish_reason": reason, "usage": {"tokens": tokens}}}


def interactions(reply: Reply, model: str, number: int) -> Iterator[dict]:
    """Google's Interactions API."""
    head = {"id": f"int_{number}", "model": model}
    yield {"event_type": "interaction.created", "interaction": head | {"status": "in_progress"}}
    steps = []
    if reply.text:
        deltas = [{"type": "text", "text": half} for half in _halves(reply.text)]
        steps.append(({"type": "model_output"}, deltas))
    for index, (name, args) in enumerate(reply.calls):
        call = {"id": f"call_{number}_{index}", "name": name, "arguments": json.loads(args)}
        steps.append(({"type": "function_call", **call}, []))
    for index, (step, deltas) in enumerate(steps):
        yield {"event_type": "step.start", "index": index, "step": step}
        yield from ({"event_type": "step.delta", "index": index, "delta": each} for each in deltas)
        yield {"event_type": "step.stop", "index": index}
    yield CLOSING
    head["usage"] = {"total_input_tokens": INPUT_TOKENS, "total_output_tokens": OUTPUT_TOKENS}
    head["status"] = reply.reason("interactions") or "completed"
    yield {"event_type": "interaction.completed", "interaction": head}


def as_aws_event(event: dict) -> bytes:
    """A prelude with the lengths, then headers and payload. Each part ends in a checksum."""
    ((kind, payload),) = event.items()
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name, 7, len(value)) + value
        for name, value in ((b":event-type", kind.encode()), (b":message-type", b"event"))
    )
    data = json.dumps(payload).encode()
    message = struct.pack(">II", len(headers) + len(data) + 16, len(headers))
    message += struct.pack(">I", zlib.crc32(message)) + headers + data
    return message + struct.pack(">I", zlib.crc32(message))

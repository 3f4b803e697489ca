"""xAI's gRPC service on the loopback. It shares its replies and records with a FakeProvider."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from google.protobuf.json_format import MessageToDict, ParseDict
from xai_sdk.proto import chat_pb2, chat_pb2_grpc, files_pb2, files_pb2_grpc

from tests.models import rules
from tests.models.fake_provider import Failure, FakeProvider
from tests.models.streams import INPUT_TOKENS, OUTPUT_TOKENS

_CODES = {401: grpc.StatusCode.UNAUTHENTICATED, 429: grpc.StatusCode.RESOURCE_EXHAUSTED}


class _Chat(chat_pb2_grpc.ChatServicer):
    def __init__(self, provider: FakeProvider) -> None:
        self._provider = provider

    def GetCompletionChunk(self, request, context):
        provider = self._provider
        provider.requests.append(body := MessageToDict(request))
        provider.headers.append(dict(context.invocation_metadata()))
        if fault := next(rules.xai(body), None):
            provider.refusals.append(fault)
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, fault)
        reply, number = provider.answer(body), next(provider.numbers)
        if isinstance(reply, Failure):
            context.abort(_CODES[reply.status], reply.message)
        calls = [
            {
                "id": f"call_{number}_{index}",
                "type": "TOOL_CALL_TYPE_CLIENT_SIDE_TOOL",
                "function": {"name": name, "arguments": args},
            }
            for index, (name, args) in enumerate(reply.calls)
        ]
        delta = {"role": "ROLE_ASSISTANT", "content": reply.text, "tool_calls": calls}
        head = {"id": f"chat_{number}", "model": request.model}
        yield ParseDict(head | {"outputs": [{"delta": delta}]}, chat_pb2.GetChatCompletionChunk())
        if not reply.cut:
            reason = "MAX_LEN" if reply.stop else "TOOL_CALLS" if calls else "STOP"
            head["outputs"] = [{"finish_reason": f"REASON_{reason}"}]
            head["usage"] = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
            yield ParseDict(head, chat_pb2.GetChatCompletionChunk())


class _Files(files_pb2_grpc.FilesServicer):
    def UploadFile(self, request_iterator, context):
        return files_pb2.File(id=f"file_{sum(len(chunk.data) for chunk in request_iterator)}")


@contextmanager
def fake_xai(provider: FakeProvider):
    """Gives its address. The SDK does without TLS only for the name `localhost`."""
    server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.max_receive_message_length", -1)])
    chat_pb2_grpc.add_ChatServicer_to_server(_Chat(provider), server)
    files_pb2_grpc.add_FilesServicer_to_server(_Files(), server)
    port = server.add_secure_port("127.0.0.1:0", grpc.local_server_credentials())
    server.start()
    try:
        yield f"http://localhost:{port}"
    finally:
        server.stop(0).wait()

"""The part of Modal's gRPC API that the adapter uses, on the loopback.

It was written from the SDK's source, and is no evidence of how the service behaves.
"""

import asyncio
import json
import socket
import threading
from base64 import urlsafe_b64encode
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from subprocess import CompletedProcess

from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Server
from modal_proto import api_pb2 as api
from modal_proto import task_command_router_pb2 as router

from tests.drivers.remote.cloud import Refused
from tests.drivers.remote.rest import KEY

TOKEN = "e30." + urlsafe_b64encode(b'{"exp": 9999999999}').decode() + ".none"
SUCCESS = {"status": api.GenericResult.GENERIC_STATUS_SUCCESS}
BASE_IMAGE = "im-base"


class ModalServer:
    """Each method in capitals answers the call of that name, with the fields of its reply."""

    cloud = None

    def __init__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=16)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._pool = ThreadPoolExecutor(32)
        self._runs, self._uploads = {}, {}
        threading.Thread(target=asyncio.run, args=(self._serve(listener),), daemon=True).start()

    async def _serve(self, listener):
        server = Server([self])
        await server.start(sock=listener)
        await server.wait_closed()

    def __mapping__(self):
        return {
            f"/{service.full_name}/{method.name}": Handler(
                partial(self._answer, method),
                Cardinality((method.client_streaming, method.server_streaming)),
                method.input_type._concrete_class,
                method.output_type._concrete_class,
            )
            for module in (api, router)
            for service in module.DESCRIPTOR.services_by_name.values()
            for method in service.methods
            if hasattr(self, method.name)
        }

    async def _answer(self, method, stream):
        if stream.metadata.get("x-modal-token-secret", KEY) != KEY:
            raise GRPCError(Status.UNAUTHENTICATED, "The fake refuses.")
        call = partial(getattr(self, method.name), *[request async for request in stream])
        try:
            fields = await asyncio.wrap_future(self._pool.submit(call))
        except Refused as refusal:
            status = Status.NOT_FOUND if refusal.args[0] == 404 else Status.FAILED_PRECONDITION
            raise GRPCError(status, "The fake refuses.") from None
        if fields or not method.server_streaming:
            await stream.send_message(method.output_type._concrete_class(**fields or {}))

    def AppGetOrCreate(self, request):
        return {"app_id": "ap-1"}

    def AuthTokenGet(self, request):
        return {"token": TOKEN}

    def EnvironmentGetOrCreate(self, request):
        settings = {"image_builder_version": "2025.06"}
        return {"environment_id": "en-1", "metadata": {"name": "main", "settings": settings}}

    def ImageGetOrCreate(self, request):
        return {"image_id": BASE_IMAGE, "result": SUCCESS}

    def ImageFromId(self, request):
        return {"image_id": request.image_id}

    def ImageDelete(self, request):
        del self.cloud.disks[request.image_id]

    def SandboxCreateV2(self, request):
        order = request.definition
        offline = order.network_access.network_access_type == api.NetworkAccess.BLOCKED
        disk = "" if order.image_id == BASE_IMAGE else order.image_id
        name = self.cloud.create(disk, offline, order.idle_timeout_secs)
        access = {"url": self.url, "jwt": TOKEN}
        return {"sandbox_id": name, "task_id": name, "command_router_access": access}

    def SandboxWaitV2(self, request):
        return {} if request.sandbox_id in self.cloud.machines else {"result": SUCCESS}

    def SandboxTerminateV2(self, request):
        self.cloud.end(request.sandbox_id)

    def TaskSnapshotFilesystem(self, request):
        return {"image_id": self.cloud.snapshot(request.task_id)}

    def TaskExecStart(self, request):
        argv, machine = list(request.command_args), self.cloud.machine(request.task_id)
        done = self._runs[request.exec_id] = Future()
        if not argv[0].endswith("fs-tools"):
            done.set_result(self.cloud.run(request.task_id, argv))
        elif wanted := json.loads(argv[1]).get("ReadFile"):
            content = machine.file(wanted["path"]).read_bytes()
            done.set_result(CompletedProcess(argv, 0, content, b""))
        else:
            self._uploads[request.exec_id] = machine.file(json.loads(argv[1])["WriteFile"]["path"])

    def TaskExecStdinWriteStream(self, first, *rest):
        self._uploads.pop(first.start.exec_id).write_bytes(b"".join(each.data for each in rest))
        self._runs[first.start.exec_id].set_result(CompletedProcess([], 0, b"", b""))

    def TaskExecStdioRead(self, request):
        done = self._runs[request.exec_id].result()
        is_output = request.file_descriptor == router.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDOUT
        data = (done.stdout if is_output else done.stderr)[request.offset :]
        return data and {"data": data}

    def TaskExecWait(self, request):
        return {"code": self._runs[request.exec_id].result().returncode}

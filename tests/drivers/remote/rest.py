"""The parts of Runloop's and Daytona's HTTP APIs that the adapters use, on the loopback.

They were written from the SDKs' source, and are no evidence of how the services behave.
"""

import json
import os
import re
import threading
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from tests.drivers.remote.cloud import Refused

KEY = "made-up-key"
TIME = "2026-01-01T00:00:00Z"
ROUTES = []
LONGEST_OUTPUT = 4000
"""Runloop cuts longer output, at a size that it does not state."""
TRUNCATED = {}


def route(pattern):
    return lambda function: ROUTES.append((re.compile(pattern), function))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        address = urlsplit(self.path)
        self.query, self.cloud = dict(parse_qsl(address.query)), self.server.cloud
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, reply = 200, self.dispatch(f"{self.command} {address.path}")
        except Refused as refusal:
            status, reply = refusal.args[0], {"message": "The fake refuses."}
        is_raw = isinstance(reply, bytes)
        data = reply if is_raw else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", f"application/{'octet-stream' if is_raw else 'json'}")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_DELETE = answer

    def dispatch(self, request):
        if self.headers["Authorization"] != f"Bearer {KEY}":
            raise Refused(401)
        for pattern, function in ROUTES:
            if found := pattern.fullmatch(request):
                return function(self, *found.groups())
        print("The fake has no route for", request)
        raise Refused(400)

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def form(self):
        head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        parts = message_from_bytes(head + self.body).get_payload()
        return {
            part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True)
            for part in parts
        }

    def log_message(self, *_):
        pass


class RestServer(ThreadingHTTPServer):
    cloud = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


@route("POST /v1/devboxes")
def _(request):
    launch = request.json["launch_parameters"]
    idle = launch["lifecycle"]["after_idle"]["idle_time_seconds"]
    offline = launch.get("network_policy_id") == "closed"
    return {"id": request.cloud.create(request.json.get("snapshot_id", ""), offline, idle)}


@route("GET /v1/devboxes")
def _(request):
    return {"devboxes": [], "has_more": False}


@route(r"(?:GET|POST) /v1/devboxes/(sb-\w+)(?:/wait_for_status)?")
def _(request, name):
    return {"id": name, "status": "running" if name in request.cloud.machines else "shutdown"}


@route(r"POST /v1/devboxes/(.+)/execute")
def _(request, name):
    done = request.cloud.run(name, ["sh", "-c", request.json["command"]])
    reply = {"status": "completed", "execution_id": (key := os.urandom(4).hex())}
    for stream, data in (("stdout", done.stdout), ("stderr", done.stderr)):
        reply |= {stream: data[-LONGEST_OUTPUT:].decode()}
        if len(data) > LONGEST_OUTPUT:
            reply[f"{stream}_truncated"] = True
            TRUNCATED[key, stream] = data.decode()
    return reply


@route(r"GET /v1/devboxes/.+/executions/(\w+)/stream_(\w+)_updates")
def _(request, key, stream):
    text = TRUNCATED.pop((key, stream))
    chunks = ({"output": text[at : at + 999], "offset": at} for at in range(0, len(text), 999))
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


def at_home(request, name, path):
    """Runloop's paths are relative to the home directory."""
    return request.cloud.machine(name).file(f"/root/{path}")


@route(r"POST /v1/devboxes/(.+)/upload_file")
def _(request, name):
    form = request.form
    at_home(request, name, form["path"].decode()).write_bytes(form["file"])
    return {}


@route(r"POST /v1/devboxes/(.+)/download_file")
def _(request, name):
    return at_home(request, name, request.json["path"]).read_bytes()


@route(r"POST /v1/devboxes/(.+)/snapshot_disk_async")
def _(request, name):
    return {"id": request.cloud.snapshot(name)}


@route(r"GET /v1/devboxes/disk_snapshots/.+/status")
def _(request):
    return {"status": "complete"}


@route(r"(?:POST /v1/devboxes/disk_snapshots|DELETE /daytona/images)/([\w-]+)(?:/delete)?")
def _(request, disk):
    del request.cloud.disks[disk]
    return {}


@route(r"POST /v1/devboxes/(.+)/shutdown")
def _(request, name):
    request.cloud.end(name)
    return {"id": name, "status": "shutdown"}


@route("GET /v1/network-policies")
def _(request):
    edited = {"id": "edited", "egress": {"allow_all": True}}
    return {"network_policies": [edited], "has_more": False}


@route("POST /v1/network-policies")
def _(request):
    return {"id": "open" if request.json["allow_all"] else "closed"}


def daytona_sandbox(request, name, status="running"):
    return {
        **dict.fromkeys(("cores_max", "cpu", "disk_mib", "memory_mib"), 1),
        "id": name,
        "name": name,
        "class": "linux",
        "port_map": [],
        "region_id": "here",
        "status": status,
        "toolbox_proxy_url": f"{request.server.url}/toolbox",
    }


def daytona_image(disk):
    return {
        **dict.fromkeys(
            ("anonymous", "default", "deprecated", "format_outdated", "platform"), False
        ),
        "id": disk,
        "class": "linux",
        "created_at": TIME,
        "updated_at": TIME,
        "status": "ready",
        "format_version": 1,
        "origin": "capture",
        "retention": "permanent",
        "region_id": "here",
        "region_ids": [],
    }


@route("POST /daytona/sandboxes")
def _(request):
    order = request.json
    offline = order.get("network_policy", {}).get("block_all", False)
    idle = order["lifecycle_policy"]["idle_expiry_seconds"]
    name = request.cloud.create(order.get("image", ""), offline, idle)
    return daytona_sandbox(request, name, "failed" if order.get("image") == "broken" else "running")


@route("GET /daytona/sandboxes")
def _(request):
    return {"sandboxes": []}


@route("GET /daytona/sandboxes/batch-wait")
def _(request):
    named = [name for name in list(request.cloud.machines) if name in request.path]
    return {"sandboxes": [daytona_sandbox(request, name) for name in named]}


@route(r"GET /daytona/sandboxes/([\w-]+)")
def _(request, name):
    request.cloud.machine(name)
    return daytona_sandbox(request, name)


@route(r"DELETE /daytona/sandboxes/([\w-]+)")
def _(request, name):
    request.cloud.end(name)
    return daytona_sandbox(request, name, "deleted")


@route(r"POST /daytona/sandboxes/(.+)/access-token")
def _(request, name):
    grant = {"token_type": "Bearer", "operations": ["*"], "expires_at": "2999-01-01T00:00:00Z"}
    return {"access_token": KEY, **grant}


@route(r"POST /daytona/sandboxes/(.+)/images")
def _(request, name):
    return daytona_image(request.cloud.snapshot(name))


@route(r"GET /daytona/images/(.+)")
def _(request, disk):
    return daytona_image(disk)


@route(r"POST /toolbox/([\w-]+)/processes")
def _(request, name):
    done = request.cloud.run(name, request.json["argv"])
    frames = [
        {"channel": channel, "cursor": "1", "data": data.decode(), "timestamp": 0}
        for channel, data in (("stdout", done.stdout), ("stderr", done.stderr))
    ]
    return {
        "id": "p",
        "createdAt": TIME,
        "cwd": "/",
        "keepLogs": "on_exit_ttl",
        "kind": "exec",
        "state": "terminal",
        "stdin": "closed",
        "truncatedHead": False,
        "reason": "exited",
        "exitCode": done.returncode,
        "logs": {"eof": True, "frames": frames, "nextCursor": "2", "truncatedHead": False},
    }


@route(r"POST /toolbox/([\w-]+)/files/upload")
def _(request, name):
    request.cloud.machine(name).file(request.query["path"]).write_bytes(request.form["file"])
    return {}


@route(r"GET /toolbox/([\w-]+)/files/download")
def _(request, name):
    return request.cloud.machine(name).file(request.query["path"]).read_bytes()

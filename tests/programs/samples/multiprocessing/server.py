"""Each request has a worker of a pool, and then a new process, write to shared memory."""

import multiprocessing
from http.server import BaseHTTPRequestHandler, HTTPServer
from multiprocessing.shared_memory import SharedMemory


def add_by_name(name):
    attached = SharedMemory(name)
    attached.buf[0] += 1


def add_under_lock(value):
    with value.get_lock():
        value.value += 1


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pool.apply(add_by_name, [memory.name])
        child = multiprocessing.get_context("spawn").Process(target=add_under_lock, args=[value])
        child.start()
        child.join()
        assert memory.buf[0] == value.value
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"%d" % value.value)


if __name__ == "__main__":
    memory = SharedMemory(create=True, size=4096)
    value = multiprocessing.get_context("spawn").Value("i")
    pool = multiprocessing.Pool(2)
    HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()

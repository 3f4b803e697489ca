"""A program that writes to files in the ways that inotify or timestamps miss.

    writer.py [WAY PATH TEXT]...             writes, and ends
    writer.py serve SOCKET                   leaves a server, which keeps its files open and mapped
    writer.py ask SOCKET [WAY PATH TEXT]...  has that server write
    writer.py ask SOCKET end                 ends that server

It runs inside sandboxes, so it uses the standard library alone.
"""

import ctypes
import errno
import mmap
import os
import platform
import socket
import struct
import sys

IO_SETUP, IO_GETEVENTS, IO_SUBMIT = (206, 208, 209) if platform.machine() == "x86_64" else (0, 4, 2)
IO_URING_SETUP, IO_URING_ENTER = 425, 426
OFFSET = 1

libc = ctypes.CDLL(None, use_errno=True)
descriptors, mappings, aio_context = {}, {}, ctypes.c_ulong()


def syscall(*arguments):
    wide = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := libc.syscall(*wide)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def by_pwrite(file, data):
    os.pwrite(file, data, OFFSET)


def by_mmap(file, data):
    """It reads first, as tmpfs then never sees the write."""
    if os.fstat(file).st_size < 16:
        os.ftruncate(file, 16)
    if file not in mappings:
        mappings[file] = mmap.mmap(file, 16)
    if mappings[file][OFFSET : OFFSET + len(data)] != data:
        mappings[file][OFFSET : OFFSET + len(data)] = data


def by_aio(file, data):
    if not aio_context.value:
        syscall(IO_SETUP, 1, ctypes.byref(aio_context))
    buffer = ctypes.create_string_buffer(data)
    fields = (0, 0, 0, 1, 0, file, ctypes.addressof(buffer), len(data), OFFSET, 0, 0, 0)
    request = ctypes.create_string_buffer(struct.pack("QIIHhIQQqQII", *fields))
    syscall(IO_SUBMIT, aio_context, 1, ctypes.byref(ctypes.c_void_p(ctypes.addressof(request))))
    syscall(IO_GETEVENTS, aio_context, 1, 1, event := ctypes.create_string_buffer(32), 0)
    assert struct.unpack_from("q", event, 16) == (len(data),)


def by_io_uring(file, data):
    try:
        ring = syscall(IO_URING_SETUP, 1, parameters := ctypes.create_string_buffer(120))
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM):
            raise
        by_aio(file, data)  # Containers often forbid io_uring.
        return
    _, tail, _, _, _, _, array = struct.unpack_from("7I", parameters, 40)
    buffer = ctypes.create_string_buffer(data)
    with mmap.mmap(ring, array + 4) as queue, mmap.mmap(ring, 64, offset=0x10000000) as requests:
        fields = (23, 0, 0, file, OFFSET, ctypes.addressof(buffer), len(data))
        struct.pack_into("BBHiQQI", requests, 0, *fields)
        struct.pack_into("I", queue, tail, 1)
        syscall(IO_URING_ENTER, ring, 1, 1, 1, 0, 0)
    os.close(ring)


def by_copy_file_range(file, data):
    """Within one file, as some kernels refuse to copy between filesystems."""
    os.copy_file_range(file, file, len(data), 0, os.fstat(file).st_size + len(data))


def by_splice(file, data):
    source, sink = os.pipe()
    os.write(sink, data)
    os.splice(source, file, len(data), offset_dst=OFFSET)
    os.close(source)
    os.close(sink)


def by_fallocate(file, data):
    """It punches a hole, and then makes the file longer."""
    assert not libc.fallocate(file, 3, ctypes.c_long(OFFSET), ctypes.c_long(len(data)))
    os.posix_fallocate(file, 0, os.fstat(file).st_size + len(data))


WAYS = [name.removeprefix("by_") for name in globals() if name.startswith("by_")]


def write(way, path, text):
    """A file is opened only once, so that later writes to it raise no event at all."""
    if (inode := os.lstat(path).st_ino) not in descriptors:
        file = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        descriptors[inode := os.fstat(file).st_ino] = file
    globals()[f"by_{way}"](descriptors[inode], text.encode())


def write_all(requests):
    for start in range(0, len(requests), 3):
        write(*requests[start : start + 3])


def serve(address):
    if os.path.lexists(address):
        os.unlink(address)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        if os.fork():
            return
        while True:
            with listener.accept()[0] as client:
                if (request := client.recv(4096).decode()) == "end\0":
                    return
                try:
                    write_all(request.split("\0")[:-1])
                    client.send(b"done")
                except OSError as error:
                    client.send(str(error).encode())


def ask(address, *requests):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(address)
        client.send("".join(f"{each}\0" for each in requests).encode())
        client.shutdown(socket.SHUT_WR)
        if (reply := client.recv(4096)) != b"done":
            sys.exit(reply.decode())


if __name__ == "__main__":
    match sys.argv[1:]:
        case "serve", address:
            serve(address)
        case "ask", *arguments:
            ask(*arguments)
        case requests:
            write_all(requests)

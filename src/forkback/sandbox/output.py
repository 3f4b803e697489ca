"""Output held in bounded memory."""

from __future__ import annotations


class Output:
    """Keeps the start and the end of a stream, and counts what it leaves out between them."""

    def __init__(self, start_size: int, end_size: int) -> None:
        self._start_size, self._end_size = start_size, end_size
        self._start, self._end = bytearray(), bytearray()
        self.total = 0

    @classmethod
    def within(cls, limit: int) -> Output:
        return cls(limit // 2, limit - limit // 2)

    def add(self, data: bytes) -> None:
        self.total += len(data)
        room = self._start_size - len(self._start)
        self._start += data[:room]
        self._end += data[room:]
        del self._end[: max(0, len(self._end) - self._end_size)]

    @property
    def cut(self) -> int:
        return self.total - len(self._start) - len(self._end)

    @property
    def kept(self) -> bytes:
        """The start and the end, with no mark between them."""
        return bytes(self._start + self._end)

    def since(self, total: int) -> bytes:
        """What has come since `total` bytes had, as far as the kept end reaches."""
        return bytes(self._end[max(0, len(self._end) - (self.total - total)) :])

    def __bytes__(self) -> bytes:
        gap = b"\n[... %d bytes of output were cut ...]\n" % self.cut if self.cut else b""
        return bytes(self._start + gap + self._end)

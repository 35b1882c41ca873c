"""A file of which one stretch is fetched once, however often it is read."""

import io
from typing import BinaryIO


class CachedRange(io.RawIOBase):
    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        file.seek(start)
        self._file, self._start, self._held = file, start, file.read(end - start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        at = self._file.tell() - self._start
        if at < 0 or size < 0 or at + size > len(self._held):
            return self._file.read(size)
        self._file.seek(size, io.SEEK_CUR)
        return self._held[at : at + size]

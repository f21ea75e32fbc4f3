"""A byte range of a disk as a file object."""

import errno
import io
import operator
import os
from typing import TYPE_CHECKING, Any, BinaryIO, SupportsIndex, cast

from farblock._buffers import flat, invalid
from farblock.errors import NoSpaceError, OutOfRangeError, ReadOnlyError

if TYPE_CHECKING:
    from farblock._disk import Disk

# Each refill is a round trip to the target.
_BUFFER_BYTES = 128 << 10

_MODES = {"br": (True, False), "bw": (False, True), "+br": (True, True), "+bw": (True, True)}


def open_range(disk: "Disk", extent: tuple[int, int | None], mode: str, buffering: int) -> BinaryIO:
    access, info = _MODES.get("".join(sorted(mode))), disk.info
    if access is None:
        raise invalid(f"{mode!r} is not a mode here. Give 'rb', 'wb' or 'r+b'")
    offset = operator.index(extent[0])
    length = max(info.size - offset, 0) if extent[1] is None else operator.index(extent[1])
    if offset < 0 or length < 0:
        raise invalid("the offset or the length is negative. Give both from 0")
    if offset + length > info.size:
        passing = f"{length} bytes at offset {offset} pass the end of the namespace"
        raise OutOfRangeError(errno.EINVAL, f"{passing}, which has {info.size} bytes")
    reads, writes = access
    if writes and info.read_only:
        raise ReadOnlyError(errno.EROFS, "the namespace is read-only. Open it with 'rb'")
    raw = Range(disk, offset, length, reads=reads, writes=writes)
    raw.mode = mode
    if buffering == 0:
        return cast(BinaryIO, raw)
    size = buffering if buffering > 1 else _BUFFER_BYTES
    if reads and writes:
        return io.BufferedRandom(raw, size)
    return io.BufferedReader(raw, size) if reads else io.BufferedWriter(raw, size)


class Range(io.RawIOBase):
    """Its size is fixed. Closing it flushes what it wrote, and leaves the disk open."""

    mode: str

    def __init__(self, disk: "Disk", offset: int, length: int, *, reads: bool, writes: bool):
        self._disk, self._offset, self._length = disk, offset, length
        self._reads, self._writes = reads, writes
        self._position = 0
        self._is_dirty = False

    def readable(self) -> bool:
        return self._reads

    def writable(self) -> bool:
        return self._writes

    def seekable(self) -> bool:
        return True

    def _left(self, *, is_allowed: bool = True) -> int:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        if not is_allowed:
            raise io.UnsupportedOperation(f"the file was opened with {self.mode!r}")
        return max(self._length - self._position, 0)

    def seek(self, offset: SupportsIndex, whence: int = os.SEEK_SET, /) -> int:
        self._left()
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}
        if whence not in bases or (position := bases[whence] + operator.index(offset)) < 0:
            raise invalid("cannot seek there. Give a position from 0")
        self._position = position
        return position

    def readinto(self, out: Any, /) -> int:
        view = flat(out)[: self._left(is_allowed=self._reads)]
        if view:
            self._disk.read_into(self._offset + self._position, view)
        self._position += len(view)
        return len(view)

    def readall(self) -> bytes:
        left = self._left(is_allowed=self._reads)
        data = self._disk.read_at(self._offset + self._position, left) if left else b""
        self._position += left
        return data

    def write(self, data: Any, /) -> int:
        view = flat(data)
        # Callers of an unbuffered file often ignore a short write.
        if len(view) > self._left(is_allowed=self._writes):
            message = f"the range has only {self._length} bytes. Open a longer one"
            raise NoSpaceError(errno.ENOSPC, message)
        if view:
            self._is_dirty = True
            self._disk.write_at(self._offset + self._position, view)
        self._position += len(view)
        return len(view)

    def flush(self) -> None:
        super().flush()
        if self._is_dirty:
            self._disk.flush()
            self._is_dirty = False

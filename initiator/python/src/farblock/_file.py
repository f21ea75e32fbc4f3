"""A byte range of a disk as a file object."""

import errno
import io
import operator
import os
import weakref
from contextlib import ExitStack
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
    file: Any = raw
    if buffering != 0:
        kind = _Updater if reads and writes else _Writer if writes else io.BufferedReader
        file = kind(raw, buffering if buffering > 1 else _BUFFER_BYTES)
    if writes:
        _writers[file] = disk
        # At the program's end, this runs before the disk's own finalizer, which is older.
        weakref.finalize(file, _close_if_alive, weakref.ref(file))
    return cast(BinaryIO, file)


if TYPE_CHECKING:
    _Base = io.BufferedWriter
else:
    _Base = object


class _Buffered(_Base):
    """What a buffer in front of a range needs, so that it neither loses nor repeats a write."""

    def write(self, data: Any, /) -> int:
        # Refused only later, it would take the writes before it along.
        return super().write(cast(Range, self.raw).fit(self.tell(), data))

    def abandon(self) -> None:
        cast(Range, self.raw).abandon()

    def close(self) -> None:
        """It tries once, so that one Ctrl-C or one deadline ends it."""
        try:
            if not self.closed:
                self.flush()
        except BaseException:
            self.abandon()
            raise
        super().close()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self.abandon()
        self.close()


_Writer = type("BufferedWriter", (_Buffered, io.BufferedWriter), {})
_Updater = type("BufferedRandom", (_Buffered, io.BufferedRandom), {})

# The files that are open for writing.
_writers: "weakref.WeakKeyDictionary[Any, Disk]" = weakref.WeakKeyDictionary()


def close_files(disk: "Disk", *, abandon: bool = False) -> None:
    """Closes those of a disk."""
    with ExitStack() as stack:
        for file, owner in list(_writers.items()):
            if owner is disk:
                stack.callback(file.abandon if abandon else file.close)


def _close_if_alive(reference: "weakref.ref[Any]") -> None:
    if (file := reference()) is not None:
        file.close()


def _disown_buffers() -> None:
    """A child's copy of a buffer would be written on top of what the parent writes later."""
    for file in list(_writers):
        if isinstance(file, _Buffered):
            file.abandon()


os.register_at_fork(after_in_child=_disown_buffers)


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

    def fit(self, position: int, data: Any) -> memoryview:
        """The bytes of `data`, if all have room. Callers often ignore a short write."""
        view = flat(data)
        if len(view) > max(self._length - position, 0):
            message = f"the range has only {self._length} bytes. Open a longer one"
            raise NoSpaceError(errno.ENOSPC, message)
        return view

    def write(self, data: Any, /) -> int:
        self._left(is_allowed=self._writes)
        if view := self.fit(self._position, data):
            self._is_dirty = True
            self._disk.write_at(self._offset + self._position, view)
        self._position += len(view)
        return len(view)

    def abandon(self) -> None:
        """Closes it with no word to the target."""
        self._is_dirty = False
        self.close()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self.abandon()
        self.close()

    def flush(self) -> None:
        super().flush()
        if self._is_dirty:
            self._disk.flush()
            self._is_dirty = False

"""What the blocking and the asyncio disk share: the connection, in whichever process."""

import errno
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from farblock import _native
from farblock._buffers import Buffer, views
from farblock._values import Info, Options, Path
from farblock.errors import ClosedError, NotFoundError


@dataclass(frozen=True, repr=False)
class Recipe:
    """What it takes to connect, here or in another process. The options may hold keys."""

    paths: list[str]
    options: list[tuple[str, str]]

    @classmethod
    def of(cls, location: str | Sequence[str], options: Options) -> Self:
        paths = [location] if isinstance(location, str) else list(location)
        texts = []
        for name, value in options.items():
            if name.endswith("_file") and isinstance(value, str | os.PathLike):
                texts.append((name, os.path.abspath(value)))
            elif value is not None:
                texts.append((name, f"{value:f}" if isinstance(value, float) else str(value)))
            elif name == "deadline":
                texts.append((name, "never"))
        return cls(paths, texts)

    def connect(self) -> "_native.Pending[_native.Connection]":
        return _native.connect(self.paths, self.options)


class Registration:
    """Memory that is open to the target, until this or its disk is closed."""

    def __init__(self, region: _native.Region, regions: set[_native.Region]) -> None:
        self._region, self._regions = region, regions
        regions.add(region)

    def close(self) -> None:
        """Closes the memory to the target, and unpins it. No call on it may be under way."""
        self._regions.discard(self._region)
        self._region.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _disconnect(connection: _native.Connection, regions: set[_native.Region]) -> None:
    connection.close()
    while regions:
        regions.pop().close()


class Handle:
    """A copy in a forked child, or one that was pickled, connects again at its first use."""

    def __init__(self, recipe: Recipe, connection: _native.Connection) -> None:
        recipe = Recipe(connection.with_full_nqn(recipe.paths), recipe.options)
        self.__setstate__((recipe, connection.identity(), False))
        self._adopt(connection)

    def __getstate__(self) -> tuple[Recipe, int, bool]:
        return self._recipe, self._identity, self._is_closed

    def __setstate__(self, state: tuple[Recipe, int, bool]) -> None:
        self._recipe, self._identity, self._is_closed = state
        self._connection: _native.Connection | None = None
        self._regions: set[_native.Region] = set()
        self._disconnect: Callable[[], Any] = lambda: None
        # By process, since a fork may copy one that is held.
        self._locks: dict[int, threading.Lock] = {}

    def _current(self) -> _native.Connection | None:
        """This process's connection, if it has one yet."""
        if self._is_closed:
            raise ClosedError(errno.ENOTCONN, "the disk has been closed. Connect again")
        connection = self._connection
        return None if connection is None or connection.is_inherited() else connection

    def _adopt(self, connection: _native.Connection) -> _native.Connection:
        """Takes a new connection, unless another thread or task was quicker."""
        if connection.identity() != self._identity:
            message = f"{self._recipe.paths[0]} now holds other data than this disk was opened on"
            raise NotFoundError(errno.ENOENT, f"{message}. Check the target, and connect again")
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if current := self._current():
                return current
            self._connection, self._regions = connection, set()
            self._disconnect = weakref.finalize(self, _disconnect, connection, self._regions)
        return connection

    def _connected(self) -> _native.Connection:
        return self._current() or self._adopt(self._recipe.connect().wait())

    def _close(self) -> None:
        self._is_closed = True
        self._disconnect()

    @property
    def closed(self) -> bool:
        return self._is_closed

    @property
    def info(self) -> Info:
        """The namespace as it is now."""
        return Info(**self._connected().info())

    @property
    def size(self) -> int:
        """Its size in bytes."""
        return self.info.size

    @property
    def block_size(self) -> int:
        """Whole blocks are quickest, but any range works."""
        return self.info.block_size

    @property
    def paths(self) -> list[Path]:
        """The state of each path."""
        return [Path(*path) for path in self._connected().paths()]

    def register(self, buffer: Buffer) -> Registration:
        """Lets RDMA move the data of `buffer`, and of any view of it, with no copy.

        This opens the memory to the target, which can read all of it at any time, and write it
        unless the buffer is read-only. It is pinned meanwhile, and counts against `ulimit -l`.
        """
        [view] = views([buffer])
        return Registration(self._connected().register(view), self._regions)

    def register_dma_buf(self, fd: int, size: int, offset: int = 0) -> _native.DmaBuf:
        """Opens `size` bytes of a dma-buf to the target, as `register` does for other memory.

        The result and its slices stand for that memory in reads and writes of whole blocks. Every
        path must be RDMA.
        """
        return self._connected().register_dma_buf(fd, offset, size)

    def __repr__(self) -> str:
        state = "closed " if self._is_closed else ""
        return f"<{state}farblock.{type(self).__name__} {' '.join(self._recipe.paths)}>"

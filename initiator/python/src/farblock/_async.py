"""The disk for asyncio."""

import asyncio
from collections.abc import Callable, Generator, Sequence
from typing import Any, Self, TypeVar, Unpack

from farblock import _native
from farblock._buffers import Buffer, Buffers, Numbers, batch, flat, views
from farblock._handle import Handle, Recipe
from farblock._loop import finish
from farblock._values import Options, ReservationKind, Reservations

T = TypeVar("T")


def connect_async(location: str | Sequence[str], **options: Unpack[Options]) -> "Connecting":
    """As `connect`, for `await` or `async with`."""
    return Connecting(Recipe.of(location, options))


class Connecting:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    async def __aenter__(self) -> "AsyncDisk":
        self._disk = AsyncDisk(self._recipe, await finish(self._recipe.connect()))
        return self._disk

    async def __aexit__(self, *_: object) -> None:
        await self._disk.close()

    def __await__(self) -> Generator[Any, None, "AsyncDisk"]:
        return self.__aenter__().__await__()


class AsyncDisk(Handle):
    """A namespace whose calls are those of `Disk`, as coroutines.

    A call that is cancelled raises `CancelledError` only once nothing touches its buffers.
    """

    async def _run(self, start: "Callable[[_native.Connection], _native.Pending[T]]") -> T:
        connection = self._current() or self._adopt(await finish(self._recipe.connect()))
        return await finish(start(connection))

    async def read_at(self, offset: int, length: int) -> bytes:
        return await self._run(lambda disk: disk.read(offset, length))

    async def read_into(self, offset: int, out: Buffers) -> None:
        await self._run(lambda disk: disk.read_into(offset, views(out)))

    async def write_at(self, offset: int, data: Buffers, *, durable: bool = False) -> None:
        await self._run(lambda disk: disk.write(offset, views(data), durable))

    async def read_batch(
        self, offsets: Numbers, out: Buffers, lengths: Numbers | None = None
    ) -> None:
        await self._run(lambda disk: disk.read_batch(*batch(offsets, out, lengths)))

    async def write_batch(
        self,
        offsets: Numbers,
        data: Buffers,
        lengths: Numbers | None = None,
        *,
        durable: bool = False,
    ) -> None:
        await self._run(lambda disk: disk.write_batch(*batch(offsets, data, lengths), durable))

    async def flush(self) -> None:
        await self._run(lambda disk: disk.flush())

    async def write_zeroes(self, offset: int, length: int) -> None:
        await self._run(lambda disk: disk.write_zeroes(offset, length))

    async def discard(self, offset: int, length: int) -> None:
        await self._run(lambda disk: disk.discard(offset, length))

    async def compare_and_write(self, offset: int, expected: Buffer, data: Buffer) -> None:
        await self._run(
            lambda disk: disk.compare_and_write(offset, bytes(flat(expected)), bytes(flat(data)))
        )

    async def register_key(self, key: int) -> None:
        await self._run(lambda disk: disk.reserve("register", key, 0, 0))

    async def replace_key(self, key: int, new_key: int) -> None:
        await self._run(lambda disk: disk.reserve("replace", key, new_key, 0))

    async def unregister_key(self, key: int) -> None:
        await self._run(lambda disk: disk.reserve("unregister", key, 0, 0))

    async def acquire(self, key: int, kind: ReservationKind) -> None:
        await self._run(lambda disk: disk.reserve("acquire", key, 0, kind))

    async def release(self, key: int, kind: ReservationKind) -> None:
        await self._run(lambda disk: disk.reserve("release", key, 0, kind))

    async def preempt(
        self, key: int, victim: int, kind: ReservationKind, *, abort: bool = True
    ) -> None:
        action = "preempt-and-abort" if abort else "preempt"
        await self._run(lambda disk: disk.reserve(action, key, victim, kind))

    async def clear_reservations(self, key: int) -> None:
        await self._run(lambda disk: disk.reserve("clear", key, 0, 0))

    async def reservations(self) -> Reservations:
        return Reservations._of(await self._run(lambda disk: disk.reservations()))

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

"""Waiting for the native module's calls in an asyncio loop."""

import asyncio
import weakref
from typing import TypeVar

from farblock import _native

T = TypeVar("T")


class _Waiters:
    """The calls that wait in one loop, by their tokens."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.notifier = _native.Notifier()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.notifier.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.notifier.take():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_WAITERS: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = (
    weakref.WeakKeyDictionary()
)


async def finish(pending: "_native.Pending[T]") -> T:
    """Waits for a call. A cancellation is passed on to it, and is raised once it has ended."""
    loop, token = asyncio.get_running_loop(), id(pending)
    waiters = _WAITERS.get(loop) or _WAITERS.setdefault(loop, _Waiters(loop))
    cancellation = None
    try:
        while not pending.poll(waiters.notifier, token):
            waiters.futures[token] = loop.create_future()
            try:
                await waiters.futures[token]
            except asyncio.CancelledError as error:
                cancellation = error
                pending.cancel()
    except BaseException:
        # The coroutine is being closed, and can await no more.
        pending.abandon()
        raise
    finally:
        waiters.futures.pop(token, None)
    if cancellation is not None:
        raise cancellation
    return pending.wait()

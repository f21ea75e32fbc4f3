"""The disk whose calls block."""

from collections.abc import Sequence
from typing import BinaryIO, Self, Unpack

from farblock._buffers import Buffer, Buffers, Numbers, batch, flat, views
from farblock._file import close_files, open_range
from farblock._handle import Handle, Recipe
from farblock._values import Options, ReservationKind, Reservations


def connect(location: str | Sequence[str], **options: Unpack[Options]) -> "Disk":
    """Connects to a namespace, such as "rdma://node1/nqn.2026-12.org.example:db/1".

    Several locations are paths to one namespace.
    """
    recipe = Recipe.of(location, options)
    return Disk(recipe, recipe.connect().wait())


class Disk(Handle):
    """A namespace. Offsets and lengths are in bytes, and need no alignment.

    Calls release the GIL, and any number of threads may make them at once. Once a call has returned
    or raised, after Ctrl-C too, nothing touches its buffers. Overlapping writes take effect in the
    order in which they started.
    """

    def read_at(self, offset: int, length: int) -> bytes:
        """Reads exactly `length` bytes."""
        return self._connected().read(offset, length).wait()

    def read_into(self, offset: int, out: Buffers) -> None:
        """Fills all of a buffer, or of each in a list, one after the other."""
        self._connected().read_into(offset, views(out)).wait()

    def write_at(self, offset: int, data: Buffers, *, durable: bool = False) -> None:
        """Writes all of a buffer, or of each in a list. `durable` asks for stable media (FUA)."""
        self._connected().write(offset, views(data), durable).wait()

    def read_batch(self, offsets: Numbers, out: Buffers, lengths: Numbers | None = None) -> None:
        """Reads a range at each offset, in parallel.

        `out` is a list with a buffer for each, or one buffer that takes them one after the other.
        Without `lengths`, that one is divided evenly, as the rows of an array are.
        """
        self._connected().read_batch(*batch(offsets, out, lengths)).wait()

    def write_batch(
        self,
        offsets: Numbers,
        data: Buffers,
        lengths: Numbers | None = None,
        *,
        durable: bool = False,
    ) -> None:
        """Writes ranges as `read_batch` reads them. Where they overlap, the last one stays."""
        self._connected().write_batch(*batch(offsets, data, lengths), durable).wait()

    def flush(self) -> None:
        """Puts every write that has ended on stable media."""
        self._connected().flush().wait()

    def write_zeroes(self, offset: int, length: int) -> None:
        """Makes a range read as zeroes, and lets the target free its space."""
        self._connected().write_zeroes(offset, length).wait()

    def discard(self, offset: int, length: int) -> None:
        """Says that the whole blocks within a range are unused. They may then hold anything."""
        self._connected().discard(offset, length).wait()

    def compare_and_write(self, offset: int, expected: Buffer, data: Buffer) -> None:
        """Writes whole blocks only if they hold `expected`, or raises `MiscompareError`."""
        self._connected().compare_and_write(offset, bytes(flat(expected)), bytes(flat(data))).wait()

    def register_key(self, key: int) -> None:
        """Makes this host a registrant."""
        self._connected().reserve("register", key, 0, 0).wait()

    def replace_key(self, key: int, new_key: int) -> None:
        """Changes this host's key."""
        self._connected().reserve("replace", key, new_key, 0).wait()

    def unregister_key(self, key: int) -> None:
        """Ends its registration, and a reservation that it alone holds."""
        self._connected().reserve("unregister", key, 0, 0).wait()

    def acquire(self, key: int, kind: ReservationKind) -> None:
        """Takes the reservation, if no host has it."""
        self._connected().reserve("acquire", key, 0, kind).wait()

    def release(self, key: int, kind: ReservationKind) -> None:
        """Gives the reservation up."""
        self._connected().reserve("release", key, 0, kind).wait()

    def preempt(self, key: int, victim: int, kind: ReservationKind, *, abort: bool = True) -> None:
        """Removes the registrants whose key is `victim`, and takes a reservation that they hold.

        With `abort`, it ends only once none of their commands can take effect.
        """
        action = "preempt-and-abort" if abort else "preempt"
        self._connected().reserve(action, key, victim, kind).wait()

    def clear_reservations(self, key: int) -> None:
        """Removes the reservation and every registrant."""
        self._connected().reserve("clear", key, 0, 0).wait()

    def reservations(self) -> Reservations:
        """Asks who has registered, and who holds the reservation."""
        return Reservations._of(self._connected().reservations().wait())

    def open(
        self, offset: int = 0, length: int | None = None, mode: str = "rb", *, buffering: int = -1
    ) -> BinaryIO:
        """A seekable file on `length` bytes from `offset`, or on all that follow it.

        `mode` is "rb", "wb" or "r+b", and none truncates. `buffering` is as for the built-in `open`.
        """
        return open_range(self, (offset, length), mode, buffering)

    def close(self) -> None:
        """Closes its files, disconnects within a second, and unregisters all buffers.

        Calls under way fail.
        """
        try:
            close_files(self)
        finally:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            close_files(self, abandon=True)
        self.close()

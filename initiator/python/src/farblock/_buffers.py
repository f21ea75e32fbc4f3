"""Callers' buffers, as flat views of bytes."""

import errno
import re
from collections.abc import Iterable, Sequence, Sized
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, TypeAlias, cast

from farblock._native import DmaBuf
from farblock.errors import InvalidArgumentError

if TYPE_CHECKING:
    from typing_extensions import Buffer as _Exporter

    class _Array(Protocol):
        """NumPy's types show the buffer protocol only from Python 3.12."""

        @property
        def __array_interface__(self) -> Any: ...


Buffer: TypeAlias = "_Exporter | _Array | DmaBuf"
Buffers: TypeAlias = "Buffer | Sequence[Buffer]"
Numbers: TypeAlias = Iterable[SupportsIndex]
View: TypeAlias = memoryview | DmaBuf

_FIELD_NAMES = re.compile(":[^:]*:")


def flat(buffer: Any) -> memoryview:
    """The bytes of anything with the buffer protocol."""
    try:
        view = memoryview(buffer)
    except ValueError as error:
        raise invalid(f"{error}. Pass a plain view of it, such as array.view('i8')") from None
    if "O" in view.format and "O" in _FIELD_NAMES.sub("", view.format):
        raise invalid("the array holds Python objects, and not data. Give it a plain dtype")
    if not view.c_contiguous:
        remedy = "Write from numpy.ascontiguousarray of it, or read into numpy.empty"
        raise invalid(f"the buffer is not one run of bytes in C order. {remedy}")
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def views(buffers: Buffers) -> list[View]:
    """The view of one buffer, or of each in a list or a tuple."""
    several = buffers if isinstance(buffers, list | tuple) else [buffers]
    return [buffer if isinstance(buffer, DmaBuf) else flat(buffer) for buffer in several]


def batch(
    offsets: Numbers, buffers: Buffers, lengths: Numbers | None
) -> tuple[Numbers, list[View], Numbers | None]:
    """The offsets and views of a batch, and the lengths of its ranges unless all are equal."""
    viewed = views(buffers)
    if lengths is None and isinstance(buffers, list | tuple):
        return offsets, viewed, [len(view) for view in viewed]
    shape: Sequence[int] = getattr(buffers, "shape", ())
    if lengths is None and len(shape) > 1:
        offsets = offsets if isinstance(offsets, Sized) else list(offsets)
        if (count := len(cast(Sized, offsets))) != shape[0]:
            raise invalid(f"there are {count} offsets for {shape[0]} rows. Give one for each")
    return offsets, viewed, lengths


def invalid(message: str) -> InvalidArgumentError:
    return InvalidArgumentError(errno.EINVAL, message)

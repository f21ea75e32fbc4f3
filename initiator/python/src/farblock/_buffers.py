"""Callers' buffers, as flat views of bytes."""

import errno
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, TypeAlias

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
    view = memoryview(buffer)
    if "O" in view.format and "O" in _FIELD_NAMES.sub("", view.format):
        raise invalid("the array holds Python objects, and not data. Give it a plain dtype")
    if not view.c_contiguous:
        raise invalid("the buffer is not one run of bytes in C order. Use numpy.ascontiguousarray")
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def views(buffers: Buffers) -> list[View]:
    """The view of one buffer, or of each in a list or a tuple."""
    several = buffers if isinstance(buffers, list | tuple) else [buffers]
    return [buffer if isinstance(buffer, DmaBuf) else flat(buffer) for buffer in several]


def batch(buffers: Buffers, lengths: Numbers | None) -> tuple[list[View], Numbers | None]:
    """The views of a batch, and the lengths of its ranges unless those are all equal."""
    viewed = views(buffers)
    if lengths is None and isinstance(buffers, list | tuple):
        return viewed, [len(view) for view in viewed]
    return viewed, lengths


def invalid(message: str) -> InvalidArgumentError:
    return InvalidArgumentError(errno.EINVAL, message)

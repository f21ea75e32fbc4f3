"""What can go wrong. Each error has an errno, and a message with the cause and the remedy."""


class Error(OSError):
    """Any failure of Farblock's."""


class InvalidArgumentError(Error, ValueError):
    """An argument or an option is wrong."""


class NotFoundError(Error, FileNotFoundError):
    """The subsystem or the namespace does not exist, or now holds other data."""


class UnreachableError(Error, ConnectionError):
    """No connection could be made."""


class AccessDeniedError(Error, PermissionError):
    """The target does not let this host in."""


class OutOfRangeError(Error):
    """The range passes the end of the namespace. Nothing was written."""


class UnalignedError(Error):
    """The request must be whole blocks."""


class ReadOnlyError(Error):
    """The namespace is read-only."""


class UnsupportedError(Error):
    """The target, the transport or the card cannot do that."""


class TargetError(Error):
    """The target failed the command, or broke the protocol."""


class NoSpaceError(Error):
    """The target is out of space, or a file object is at its end."""


class ReservationConflictError(Error):
    """Another host's reservation forbids it."""


class MiscompareError(Error):
    """The blocks held other data, so nothing was written."""


class OutcomeUnknownError(Error):
    """The command may or may not have been carried out."""


class WritesLostError(Error):
    """Writes that were acknowledged may be lost."""


class DeadlineError(Error, TimeoutError):
    """No path worked before the deadline."""


class ClosedError(Error):
    """The disk has been closed."""


class PanickedError(Error):
    """A bug in Farblock has closed the connection."""


def _make(kind: str, errno: int, message: str) -> Error:
    """The error that the native module raises."""
    chosen: type[Error] = globals().get(f"{kind}Error", Error)
    return chosen(errno, message)

"""NVMe over Fabrics namespaces, over RDMA and TCP.

with farblock.connect("rdma://node1/nqn.2026-12.org.example:db/1") as disk:
    disk.write_at(0, array)
    disk.read_into(0, out)
    disk.flush()
"""

from farblock._async import AsyncDisk, connect_async
from farblock._disk import Disk, connect
from farblock._handle import Registration
from farblock._native import VERSION as __version__
from farblock._native import DmaBuf
from farblock._values import Info, Options, Path, Registrant, ReservationKind, Reservations
from farblock.errors import (
    AccessDeniedError,
    ClosedError,
    DeadlineError,
    Error,
    InvalidArgumentError,
    MiscompareError,
    NoSpaceError,
    NotFoundError,
    OutcomeUnknownError,
    OutOfRangeError,
    PanickedError,
    ReadOnlyError,
    ReservationConflictError,
    TargetError,
    UnalignedError,
    UnreachableError,
    UnsupportedError,
    WritesLostError,
)

__all__ = [
    "AccessDeniedError",
    "AsyncDisk",
    "ClosedError",
    "DeadlineError",
    "Disk",
    "DmaBuf",
    "Error",
    "Info",
    "InvalidArgumentError",
    "MiscompareError",
    "NoSpaceError",
    "NotFoundError",
    "Options",
    "OutOfRangeError",
    "OutcomeUnknownError",
    "PanickedError",
    "Path",
    "ReadOnlyError",
    "Registrant",
    "Registration",
    "ReservationConflictError",
    "ReservationKind",
    "Reservations",
    "TargetError",
    "UnalignedError",
    "UnreachableError",
    "UnsupportedError",
    "WritesLostError",
    "__version__",
    "connect",
    "connect_async",
]

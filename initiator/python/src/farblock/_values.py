"""Options, and what a target says of itself."""

import enum
import os
from dataclasses import dataclass
from typing import Literal, Self, TypedDict


class Options(TypedDict, total=False):
    """How to connect. A time is seconds, or text such as "500ms"."""

    host_nqn: str
    host_id: str
    dhchap_key: str
    dhchap_key_file: str | os.PathLike[str]
    dhchap_controller_key: str
    dhchap_controller_key_file: str | os.PathLike[str]
    tls_key: str
    tls_key_file: str | os.PathLike[str]
    concat: bool
    allow_plain_text: bool
    queues: int
    depth: int
    tos: int
    ack_timeout: float | str
    header_digest: bool
    data_digest: bool
    keep_alive: float | str
    deadline: float | str | None
    write_cache: Literal["through", "back"]
    policy: Literal["failover", "round-robin", "least-queue-depth"]
    all_paths: bool
    follow_referrals: bool
    only_writer: bool
    buffer_memory: int | str


@dataclass(frozen=True)
class Info:
    """A namespace, and who this connection is to its target. Sizes are in bytes."""

    nqn: str
    nsid: int
    uuid: str | None
    size: int
    block_size: int
    read_only: bool
    max_compare_and_write: int
    host_nqn: str
    host_id: str


@dataclass(frozen=True)
class Path:
    """One way to the target. Its state is "live" while it carries I/O."""

    address: str
    state: str
    error: str | None


class ReservationKind(enum.IntEnum):
    """Who may do what while a reservation is held. The numbers are NVMe's."""

    WRITE_EXCLUSIVE = 1
    EXCLUSIVE_ACCESS = 2
    WRITE_EXCLUSIVE_REGISTRANTS_ONLY = 3
    EXCLUSIVE_ACCESS_REGISTRANTS_ONLY = 4
    WRITE_EXCLUSIVE_ALL_REGISTRANTS = 5
    EXCLUSIVE_ACCESS_ALL_REGISTRANTS = 6


@dataclass(frozen=True)
class Registrant:
    """A host that has registered a key."""

    host_id: str
    key: int
    holds: bool


@dataclass(frozen=True)
class Reservations:
    """A namespace's reservation, if one is held, and its registrants."""

    generation: int
    kind: ReservationKind | None
    persistent: bool
    registrants: tuple[Registrant, ...]

    @classmethod
    def _of(cls, report: tuple[int, int | None, bool, list[tuple[str, int, bool]]]) -> Self:
        generation, kind, persistent, hosts = report
        held = None if kind is None else ReservationKind(kind)
        return cls(generation, held, persistent, tuple(Registrant(*host) for host in hosts))

//! Reservations: how hosts that share a namespace keep each other out of it.
//!
//! A host registers a key, and may then acquire the namespace's one reservation, or take it from
//! another. Both belong to the [host's ID](crate::Host::id), so they cover all of its connections,
//! and outlast them.

use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::reservation::{self as wire, Keys, PersistenceChange, ReservationType, Reserve};
use farblock_nvme::{Command, Nsid};
use zerocopy::{FromBytes, IntoBytes};

use super::error::Error;

/// Who may do what while a reservation is held. Its holder may do anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Kind {
    /// Other hosts may read.
    WriteExclusive = 1,
    /// Other hosts may do nothing.
    ExclusiveAccess = 2,
    /// Registrants may write, and any host may read.
    WriteExclusiveRegistrantsOnly = 3,
    /// Registrants may read and write, and other hosts may do nothing.
    ExclusiveAccessRegistrantsOnly = 4,
    /// As `WriteExclusiveRegistrantsOnly`, and every registrant holds it.
    WriteExclusiveAllRegistrants = 5,
    /// As `ExclusiveAccessRegistrantsOnly`, and every registrant holds it.
    ExclusiveAccessAllRegistrants = 6,
}

impl Kind {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::WriteExclusive,
        Self::ExclusiveAccess,
        Self::WriteExclusiveRegistrantsOnly,
        Self::ExclusiveAccessRegistrantsOnly,
        Self::WriteExclusiveAllRegistrants,
        Self::ExclusiveAccessAllRegistrants,
    ];

    /// Whether every registrant is a holder.
    pub fn is_held_by_all(self) -> bool {
        self.code().is_held_by_all()
    }

    pub(crate) fn code(self) -> ReservationType {
        ReservationType(self as u8)
    }
}

/// A change to a namespace's reservations. `key` is always this host's own, and with the wrong one
/// the change fails with [`Error::ReservationConflict`].
///
/// It moves to another path only if the target has said that this one can't serve it. If its
/// connection is lost, it ends in [`Error::OutcomeUnknown`], and a [`Report`] tells what happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Action {
    /// Become a registrant. From then on the namespace's reservations outlast a restart of the
    /// target, if [they can](crate::NamespaceInfo::can_persist_reservations).
    Register { key: u64 },
    /// Change this host's key to `new_key`.
    Replace { key: u64, new_key: u64 },
    /// Cease to be a registrant, and give up a reservation that no other host holds too.
    Unregister { key: u64 },
    /// Take the reservation, if no host has it.
    Acquire { key: u64, kind: Kind },
    /// Give up the reservation, which is of this `kind`.
    Release { key: u64, kind: Kind },
    /// Remove the reservation and every registrant.
    Clear { key: u64 },
    /// Remove the registrants whose key is `victim`. If that is the holder's, this host gets a
    /// reservation of this `kind`. Where all registrants hold it, 0 stands for all the others.
    Preempt { key: u64, victim: u64, kind: Kind },
    /// As `Preempt`, but it ends only once none of the victims' commands can take effect.
    PreemptAndAbort { key: u64, victim: u64, kind: Kind },
}

impl Action {
    /// The action's SQE and data. `persist` says whether the namespace has PTPL.
    pub(crate) fn encode(self, nsid: Nsid, persist: bool) -> (Command, Vec<u8>) {
        use IoOpcode as Op;
        let (register, acquire) = (Op::RESERVATION_REGISTER, Op::RESERVATION_ACQUIRE);
        let release = Op::RESERVATION_RELEASE;
        let (opcode, action, kind, current, other) = match self {
            Self::Register { key } => (register, Reserve::REGISTER, None, 0, key),
            Self::Replace { key, new_key } => (register, Reserve::REPLACE, None, key, new_key),
            Self::Unregister { key } => (register, Reserve::UNREGISTER, None, key, 0),
            Self::Acquire { key, kind } => (acquire, Reserve::ACQUIRE, Some(kind), key, 0),
            Self::Release { key, kind } => (release, Reserve::RELEASE, Some(kind), key, 0),
            Self::Clear { key } => (release, Reserve::CLEAR, None, key, 0),
            Self::Preempt { key, victim, kind } => {
                (acquire, Reserve::PREEMPT, Some(kind), key, victim)
            }
            Self::PreemptAndAbort { key, victim, kind } => {
                (acquire, Reserve::PREEMPT_AND_ABORT, Some(kind), key, victim)
            }
        };
        let mut arguments = Reserve::new(action, kind.map_or(ReservationType(0), Kind::code));
        if persist && matches!(self, Self::Register { .. } | Self::Replace { .. }) {
            arguments.persistence = PersistenceChange::new().with_change(true).with_persist(true);
        }
        let keys = Keys { current: current.into(), other: other.into() };
        let data = if opcode == release { keys.current.as_bytes() } else { keys.as_bytes() };
        (Command::new(opcode.0, nsid.0, arguments), data.into())
    }
}

/// A namespace's reservation and registrants.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Rises when a registration changes.
    pub generation: u32,
    /// The reservation, if one is held.
    pub kind: Option<Kind>,
    /// Whether all of this outlasts a restart of the target.
    pub persistent: bool,
    /// The hosts that have registered.
    pub registrants: Vec<Registrant>,
}

/// A host that has registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Registrant {
    /// Its [ID](crate::Host::id).
    pub host_id: [u8; 16],
    /// Its key.
    pub key: u64,
    /// Whether it holds the reservation.
    pub holds: bool,
}

impl Report {
    /// Reads what [`Operation::ReportReservations`](crate::polled::Operation::ReportReservations)
    /// has filled in. `None` if the buffer was too small for it.
    pub fn decode(data: &[u8]) -> Result<Option<Self>, Error> {
        let Ok((header, rest)) = wire::ReportHeader::read_from_prefix(data) else {
            return Ok(None);
        };
        let kind = Kind::ALL.iter().copied().find(|kind| kind.code() == header.kind);
        if kind.is_none() && header.kind.0 != 0 {
            let what =
                format!("its Reservation Report has the unknown type {:#04x}", header.kind.0);
            return Err(Error::Protocol(what));
        }
        let count = header.registrants.get().into();
        let Ok((entries, _)) = <[wire::Registrant]>::ref_from_prefix_with_elems(rest, count) else {
            return Ok(None);
        };
        let registrants = entries.iter().map(|entry| Registrant {
            host_id: entry.host_id,
            key: entry.key.get(),
            holds: kind.is_some_and(|kind| kind.is_held_by_all() || entry.holds & 1 != 0),
        });
        Ok(Some(Self {
            generation: header.generation.get(),
            kind,
            persistent: header.persistent & 1 != 0,
            registrants: registrants.collect(),
        }))
    }

    /// The registrant with this host ID.
    pub fn registrant(&self, host_id: [u8; 16]) -> Option<&Registrant> {
        self.registrants.iter().find(|registrant| registrant.host_id == host_id)
    }
}

/// What another host has done to this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Notice {
    /// It has removed this host's registration, with any reservation that this host held.
    Preempted,
    /// It has released a reservation that let this host in, or has changed its kind.
    Released,
    /// It has removed the reservation and every registrant.
    Cleared,
}

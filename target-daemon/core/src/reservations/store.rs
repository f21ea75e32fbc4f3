//! Reservations on stable media.
//!
//! A store has two slots, and a change is written to each in turn. A crash can tear only one, and
//! once a change is complete, either slot alone has it. `docs/internals/formats.md` gives the
//! format.

use std::sync::{Arc, Mutex};

use farblock_backend::Backend;
use farblock_nvme::PAGE_BYTES;
use farblock_nvme::reservation::ReservationType;
use uuid::Uuid;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{MAX_REGISTRANTS, Reservations};
use crate::ids::HostId;

const MAGIC: [u8; 8] = *b"FarbResv";
const VERSION: u32 = 1;
const SLOT_BYTES: usize = 32 << 10;

/// The checksum covers everything from here to the end of the registrants.
const CHECKED_FROM: usize = 12;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    checksum: U32,
    version: U32,
    sequence: U64,
    namespace: [u8; 16],
    generation: U32,
    kind: ReservationType,
    persistent: u8,
    registrants: U16,
    holder: HostId,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Registrant {
    host: HostId,
    key: U64,
}

/// The longest record. The last page of each slot is left to the owner of the store's file.
const RECORD_BYTES: usize = 28 << 10;

const _: () =
    assert!(size_of::<Header>() + MAX_REGISTRANTS * size_of::<Registrant>() <= RECORD_BYTES);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DamagedStore {
    #[error("it is damaged, or holds something else")]
    Unreadable,
    /// The store has this format version, which is too new.
    #[error("it has format version {0}, which is newer than this farblockd's {VERSION}")]
    Newer(u32),
    /// The store belongs to the namespace with this UUID.
    #[error("it belongs to the namespace with UUID {0}")]
    Foreign(Uuid),
}

/// Where one namespace's reservations are kept, and what they were when it was opened.
#[derive(Clone, Debug)]
pub struct ReservationStore {
    pub(crate) backend: Arc<dyn Backend>,
    namespace: Uuid,
    pub(crate) loaded: Reservations,
    /// The last sequence number that was tried, and the slot that is surely whole and up to date.
    progress: Arc<Mutex<(u64, usize)>>,
}

impl ReservationStore {
    pub const BYTES: usize = 2 * SLOT_BYTES;

    /// The contents of a new store for the namespace with this UUID.
    pub fn blank(namespace: Uuid) -> Vec<u8> {
        let mut slot =
            encode(&Reservations { persistent: true, ..Default::default() }, namespace, 0);
        slot.resize(SLOT_BYTES, 0);
        slot.repeat(2)
    }

    pub fn open(
        backend: Arc<dyn Backend>,
        contents: &[u8],
        namespace: Uuid,
    ) -> Result<Self, DamagedStore> {
        let slots = contents.get(..Self::BYTES).unwrap_or_default().chunks(SLOT_BYTES);
        let mut whole = Vec::new();
        for (index, slot) in slots.enumerate() {
            match decode(slot, namespace) {
                Ok((sequence, loaded)) => whole.push(((sequence, index), loaded)),
                Err(DamagedStore::Unreadable) => {}
                Err(other) => return Err(other),
            }
        }
        let (progress, loaded) =
            whole.into_iter().max_by_key(|it| it.0).ok_or(DamagedStore::Unreadable)?;
        Ok(Self { backend, namespace, loaded, progress: Arc::new(progress.into()) })
    }

    /// A store with no reservations, on storage that holds [`ReservationStore::blank`] by the time
    /// of its first write.
    pub fn empty(backend: Arc<dyn Backend>, namespace: Uuid) -> Self {
        let loaded = Reservations { persistent: true, ..Default::default() };
        Self { backend, namespace, loaded, progress: Arc::default() }
    }

    /// Whether a host held a reservation when it was opened.
    pub fn is_reserved(&self) -> bool {
        self.loaded.held.is_some()
    }

    /// The storage that the store is on.
    pub fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    /// A new record, in whole pages.
    pub(crate) fn record(&self, reservations: &Reservations) -> Vec<u8> {
        let sequence = &mut self.progress.lock().unwrap().0;
        // Only a foreign file can be at the last number. Both slots are written, so a tie is
        // harmless.
        *sequence = sequence.saturating_add(1);
        encode(reservations, self.namespace, *sequence)
    }

    /// The offset of the slot that can be overwritten safely.
    pub(crate) fn spare_offset(&self) -> u64 {
        ((1 - self.progress.lock().unwrap().1) * SLOT_BYTES) as u64
    }

    /// Records that the spare slot has been written, which makes the other one the spare.
    pub(crate) fn written(&self) {
        self.progress.lock().unwrap().1 ^= 1;
    }
}

fn encode(reservations: &Reservations, namespace: Uuid, sequence: u64) -> Vec<u8> {
    let Reservations { generation, keys, held, .. } = reservations;
    let (kind, holder) = held.unwrap_or_default();
    let header = Header {
        magic: MAGIC,
        checksum: U32::ZERO,
        version: VERSION.into(),
        sequence: sequence.into(),
        namespace: namespace.into_bytes(),
        generation: (*generation).into(),
        kind,
        persistent: reservations.persistent.into(),
        registrants: (keys.len() as u16).into(),
        holder,
    };
    let registrants =
        Vec::from_iter(keys.iter().map(|(&host, &key)| Registrant { host, key: key.into() }));
    let mut bytes = [header.as_bytes(), registrants.as_bytes()].concat();
    let checksum = crc32c::crc32c(&bytes[CHECKED_FROM..]);
    bytes[MAGIC.len()..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
    bytes.resize(bytes.len().next_multiple_of(PAGE_BYTES), 0);
    bytes
}

fn decode(slot: &[u8], namespace: Uuid) -> Result<(u64, Reservations), DamagedStore> {
    let parts = Header::ref_from_prefix(slot).ok().and_then(|(header, rest)| {
        let count = header.registrants.get().into();
        Some((header, <[Registrant]>::ref_from_prefix_with_elems(rest, count).ok()?.0))
    });
    let whole = parts.filter(|(header, registrants)| {
        let checked = &slot[CHECKED_FROM..size_of::<Header>() + size_of_val(*registrants)];
        header.magic == MAGIC && header.checksum == crc32c::crc32c(checked)
    });
    let (header, registrants) = whole.ok_or(DamagedStore::Unreadable)?;
    if header.version > VERSION {
        return Err(DamagedStore::Newer(header.version.get()));
    } else if header.namespace != namespace.into_bytes() {
        return Err(DamagedStore::Foreign(Uuid::from_bytes(header.namespace)));
    }
    let reservations = Reservations {
        generation: header.generation.get(),
        persistent: header.persistent != 0,
        keys: registrants.iter().map(|it| (it.host, it.key.get())).collect(),
        held: (header.kind.0 != 0).then_some((header.kind, header.holder)),
    };
    let is_sound = registrants.len() <= MAX_REGISTRANTS
        && reservations.held.is_none_or(|(kind, holder)| {
            kind.is_valid() && reservations.keys.contains_key(&holder)
        });
    is_sound.then_some((header.sequence.get(), reservations)).ok_or(DamagedStore::Unreadable)
}

//! Leaving out the data of NVMe I/O, which a real card moves without the processor.
//!
//! This is all that the card knows of NVMe.

use crate::settings::SETTINGS;
use crate::wire::{Header, Opcode};

const COMMAND_BYTES: u32 = 64;

/// An I/O queue also carries the data of its Connect command, which has this size, and keys and
/// lists that are shorter than a block. Those are always moved.
const CONNECT_DATA_BYTES: u32 = 1024;
const BLOCK_BYTES: u32 = 512;

#[derive(Clone, Copy, PartialEq)]
pub enum Payload {
    Moved,
    Skipped,
}

impl Payload {
    /// The choice for the connection that was asked for with this private data.
    pub fn of_connection(private_data: &[u8]) -> Self {
        let is_io_queue = private_data.get(2..4).is_some_and(|queue_id| queue_id != [0, 0]);
        if is_io_queue && !SETTINGS.payload { Self::Skipped } else { Self::Moved }
    }

    /// How much of the start of a message is moved.
    #[inline]
    pub(super) fn moved_bytes(self, header: &Header) -> u32 {
        let is_send = matches!(header.opcode, Opcode::Send | Opcode::SendWithInvalidate);
        let capsule = if is_send { header.length.min(COMMAND_BYTES) } else { 0 };
        let data = header.length - capsule;
        let is_moved = self == Self::Moved || data == CONNECT_DATA_BYTES || data < BLOCK_BYTES;
        if is_moved { header.length } else { capsule }
    }

    /// Whether the peer need not hear of a request at all.
    #[inline]
    pub(super) fn skips(self, header: &Header) -> bool {
        matches!(header.opcode, Opcode::Read | Opcode::Write)
            && self.moved_bytes(header) < header.length
    }
}

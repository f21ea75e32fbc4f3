//! Log pages, other than [`crate::discovery`]'s.

use zerocopy::FromBytes;
use zerocopy::little_endian::{U16, U32, U64, U128};

use crate::Text;

codes! {
    /// LID: which log.
    pub struct LogId {
        /// A list of [`ErrorEntry`], newest first.
        ERRORS = 0x01,
        /// [`Health`].
        HEALTH = 0x02,
        /// [`Firmware`].
        FIRMWARE = 0x03,
        /// Up to 1024 namespace IDs.
        CHANGED_NAMESPACES = 0x04,
        /// [`Effects`].
        EFFECTS = 0x05,
        /// See [`ana_states`].
        ANA = 0x0c,
        /// See [`crate::discovery`].
        DISCOVERY = 0x70,
        /// [`crate::reservation::Notification`].
        RESERVATIONS = 0x80,
        /// Farblock's own: [`crate::vendor::OtherWriter`].
        OTHER_WRITER = 0xc0,
        /// Farblock's own: see [`crate::vendor`].
        PATHS = 0xc1,
    }
}

wire! {
    /// A command that failed.
    pub struct ErrorEntry: 64 {
        /// Which error this was, counting from 1.
        pub count: U64,
        /// SQID: the command's queue.
        pub queue_id: U16,
        /// CID: the command.
        pub command_id: U16,
        /// Its status, shifted left by one as in a completion.
        pub status: U16,
        /// Where in the command the fault is, or all ones.
        pub location: U16,
        /// LBA: the first block that it named.
        pub block: U64,
        /// NSID: its namespace.
        pub nsid: U32,
        reserved: [u8; 36],
    }
}

wire! {
    /// The SMART log.
    pub struct Health: 512 {
        /// What is wrong.
        pub warnings: Warnings,
        /// The temperature, or 0.
        pub kelvin: U16,
        /// Spare capacity left.
        pub spare_percent: u8,
        /// Less spare capacity than this is a warning.
        pub least_spare_percent: u8,
        /// How much of its expected life has been used. It can pass 100.
        pub used_percent: u8,
        reserved_6: [u8; 26],
        /// In thousands of 512 bytes, rounded up.
        pub data_units_read: U128,
        /// In thousands of 512 bytes, rounded up.
        pub data_units_written: U128,
        /// Read and Compare commands.
        pub reads: U128,
        /// Write commands.
        pub writes: U128,
        reserved_96: [u8; 16],
        /// Times that it was switched on.
        pub power_cycles: U128,
        /// How long it has been on.
        pub power_on_hours: U128,
        /// Times that it lost power without notice.
        pub unsafe_shutdowns: U128,
        /// Commands that the medium failed.
        pub media_errors: U128,
        /// Entries ever made in the error log.
        pub error_entries: U128,
        reserved_192: [u8; 320],
    }
}

bits! {
    /// The critical warnings of the SMART log.
    pub struct Warnings: u8 {
        /// Little spare capacity is left.
        pub spare_low: bool,
        /// It is too hot or too cold.
        pub temperature: bool,
        /// The medium can't be relied on.
        pub reliability_degraded: bool,
        /// The medium can no longer be written.
        pub read_only: bool,
        /// What protects its cache from a power loss has failed.
        pub backup_failed: bool,
        #[bits(3)]
        __: u8,
    }
}

wire! {
    /// The firmware slots.
    pub struct Firmware: 512 {
        /// The slot in use, counting from 1.
        pub active: u8,
        reserved_1: [u8; 7],
        /// The version in each slot.
        pub versions: [Text<8>; 7],
        reserved_64: [u8; 448],
    }
}

wire! {
    /// Which commands are supported, by opcode.
    pub struct Effects: 4096 {
        /// Admin commands.
        pub admin: [Effect; 256],
        /// I/O commands.
        pub io: [Effect; 256],
        reserved: [u8; 2048],
    }
}

bits! {
    /// What one command does.
    pub struct Effect: u32 as U32 {
        /// CSUPP: it is supported.
        pub supported: bool,
        /// LBCC: it may change the contents of blocks.
        pub changes_blocks: bool,
        #[bits(30)]
        __: u32,
    }
}

codes! {
    /// How well a controller reaches a group of namespaces.
    pub struct AnaState {
        /// At its best.
        OPTIMIZED = 0x01,
        /// It works, but another path is better.
        NON_OPTIMIZED = 0x02,
        /// Not at present.
        INACCESSIBLE = 0x03,
        /// Never again.
        PERSISTENT_LOSS = 0x04,
        /// It is between two states.
        CHANGE = 0x0f,
    }
}

wire! {
    /// The start of the ANA log.
    pub struct AnaHeader: 16 {
        /// CHGCNT: rises with every change.
        pub changes: U64,
        /// How many groups follow.
        pub groups: U16,
        reserved: [u8; 6],
    }
}

wire! {
    /// One group of the ANA log. Its namespace IDs follow.
    pub struct AnaGroup: 32 {
        /// ANAGRPID: the group.
        pub id: U32,
        /// How many namespace IDs follow.
        pub namespaces: U32,
        /// Rises with every change.
        pub changes: U64,
        /// The state, in the low four bits.
        pub state: u8,
        reserved: [u8; 15],
    }
}

/// Each group of an ANA log with its state. `None` if the log is cut short.
pub fn ana_states(log: &[u8]) -> Option<Vec<(u32, AnaState)>> {
    let (header, mut rest) = AnaHeader::ref_from_prefix(log).ok()?;
    let mut next_group = |_| {
        let (group, ids) = AnaGroup::ref_from_prefix(rest).ok()?;
        (_, rest) =
            <[U32]>::ref_from_prefix_with_elems(ids, group.namespaces.get() as usize).ok()?;
        Some((group.id.get(), AnaState(group.state % 16)))
    };
    (0..header.groups.get()).map(&mut next_group).collect()
}

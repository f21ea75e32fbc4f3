//! The NVM command set: what I/O queues carry.

use zerocopy::little_endian::{U16, U32, U64};

codes! {
    /// The opcode of an I/O command.
    pub struct IoOpcode {
        /// Make completed writes durable.
        FLUSH = 0x00,
        /// Write blocks.
        WRITE = 0x01,
        /// Read blocks.
        READ = 0x02,
        /// Compare blocks with the host's data.
        COMPARE = 0x05,
        /// Set blocks to zero.
        WRITE_ZEROES = 0x08,
        /// Give hints about ranges, such as that they are unused.
        DATASET_MANAGEMENT = 0x09,
        /// Check that blocks can be read.
        VERIFY = 0x0c,
        /// Register, unregister, or change keys.
        RESERVATION_REGISTER = 0x0d,
        /// List the registrants.
        RESERVATION_REPORT = 0x0e,
        /// Take a reservation, or preempt others.
        RESERVATION_ACQUIRE = 0x11,
        /// Release or clear a reservation.
        RESERVATION_RELEASE = 0x15,
        /// Copy ranges to one place in the same namespace.
        COPY = 0x19,
        /// Farblock's own: see [`crate::vendor`].
        HOLD = 0x80,
        /// Farblock's own: see [`crate::vendor`].
        CLAIM = 0x81,
    }
}

wire! {
    /// The arguments of Read, Write, Compare, Verify and Write Zeroes.
    pub struct BlockRange: 24 {
        /// SLBA: the first block.
        pub start: U64,
        /// NLB, 0's based.
        blocks_less_one: U16,
        /// How to treat the blocks.
        pub control: Control,
        hints: [U32; 3],
    }
}

bits! {
    /// The flags of a [`BlockRange`].
    pub struct Control: u16 as U16 {
        #[bits(9)]
        __: u16,
        /// DEAC: Write Zeroes may free the blocks.
        pub deallocate: bool,
        /// PRINFO: protection information.
        #[bits(4)]
        pub protection: u8,
        /// FUA: complete only once the data is durable.
        pub force_unit_access: bool,
        /// LR: don't try hard.
        pub limited_retry: bool,
    }
}

impl BlockRange {
    /// The most blocks that one command can name.
    pub const MAX_BLOCKS: u32 = 1 << 16;

    /// `blocks` blocks from `start` on.
    ///
    /// # Panics
    /// Unless `blocks` is between 1 and [`BlockRange::MAX_BLOCKS`].
    pub fn new(start: u64, blocks: u32, control: Control) -> Self {
        let less_one = u16::try_from(blocks.wrapping_sub(1)).expect("1 to 65536 blocks");
        Self { start: start.into(), blocks_less_one: less_one.into(), control, ..Self::default() }
    }

    /// How many blocks the command names.
    pub fn blocks(&self) -> u32 {
        u32::from(self.blocks_less_one.get()) + 1
    }
}

wire! {
    /// DSM: the arguments of Dataset Management. Its data is a list of [`DatasetRange`].
    pub struct DatasetManagement: 24 {
        /// NR, 0's based.
        ranges_less_one: u8,
        reserved_1: [u8; 3],
        /// What is said about the ranges.
        pub attributes: DatasetAttributes,
        reserved_5: [u8; 19],
    }
}

bits! {
    /// What Dataset Management says about its ranges.
    pub struct DatasetAttributes: u8 {
        #[bits(2)]
        __: u8,
        /// AD: the host no longer needs their contents.
        pub deallocate: bool,
        #[bits(5)]
        __: u8,
    }
}

impl DatasetManagement {
    /// Deallocates `ranges` ranges.
    ///
    /// # Panics
    /// Unless `ranges` is between 1 and 256.
    pub fn deallocate(ranges: usize) -> Self {
        Self {
            ranges_less_one: u8::try_from(ranges.wrapping_sub(1)).expect("1 to 256 ranges"),
            attributes: DatasetAttributes::new().with_deallocate(true),
            ..Self::default()
        }
    }

    /// How many ranges the data holds.
    pub fn ranges(&self) -> usize {
        usize::from(self.ranges_less_one) + 1
    }
}

wire! {
    /// One range of a Dataset Management command.
    pub struct DatasetRange: 16 {
        /// Access hints.
        pub context: U32,
        /// How many blocks. Not 0's based.
        pub blocks: U32,
        /// SLBA: the first block.
        pub start: U64,
    }
}

wire! {
    /// The arguments of Copy. Its data is a list of [`CopyRange`].
    pub struct CopyTo: 24 {
        /// SDLBA: the first block to write.
        pub start: U64,
        /// NR, 0's based.
        ranges_less_one: u8,
        /// The format of the list, in the low four bits. [`CopyRange`] is format 0.
        pub format: u8,
        /// How to treat the blocks that are written.
        pub control: Control,
        hints: [U32; 3],
    }
}

impl CopyTo {
    /// Copies `ranges` ranges, one after the other, to the blocks from `start` on.
    ///
    /// # Panics
    /// Unless `ranges` is between 1 and 256.
    pub fn new(start: u64, ranges: usize, control: Control) -> Self {
        let ranges_less_one = u8::try_from(ranges.wrapping_sub(1)).expect("1 to 256 ranges");
        Self { start: start.into(), ranges_less_one, control, ..Self::default() }
    }

    /// How many ranges the data holds.
    pub fn ranges(&self) -> usize {
        usize::from(self.ranges_less_one) + 1
    }
}

wire! {
    /// One source of a Copy command.
    pub struct CopyRange: 32 {
        reserved_0: [u8; 8],
        /// SLBA: the first block.
        pub start: U64,
        /// NLB, 0's based.
        blocks_less_one: U16,
        reserved_18: [u8; 14],
    }
}

impl CopyRange {
    /// `blocks` blocks from `start` on.
    ///
    /// # Panics
    /// Unless `blocks` is between 1 and [`BlockRange::MAX_BLOCKS`].
    pub fn new(start: u64, blocks: u32) -> Self {
        let BlockRange { start, blocks_less_one, .. } =
            BlockRange::new(start, blocks, Control::new());
        Self { start, blocks_less_one, ..Self::default() }
    }

    /// How many blocks it names.
    pub fn blocks(&self) -> u32 {
        u32::from(self.blocks_less_one.get()) + 1
    }
}

arguments!(BlockRange, DatasetManagement, CopyTo);

//! The ublk driver's structures and constants, from `linux/ublk_cmd.h`, in native byte order.

use rustix::ioctl::opcode;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The driver counts in these sectors, whatever the block size is.
pub const SECTOR_BYTES: u64 = 512;

/// `UBLK_MAX_QUEUE_DEPTH`, which sets the spacing of the queues' descriptor tables.
pub const MAX_DEPTH: usize = 4096;

pub mod feature {
    /// A write is announced first, and copied once it has been given a buffer.
    pub const NEED_GET_DATA: u64 = 1 << 2;
    pub const USER_RECOVERY: u64 = 1 << 3;
    pub const USER_RECOVERY_REISSUE: u64 = 1 << 4;
    pub const UPDATE_SIZE: u64 = 1 << 10;
}

pub mod state {
    /// The device has no disk: not yet, or no longer.
    pub const DEAD: u16 = 0;
    /// The serving process has died, and the disk holds its I/O for the next.
    pub const QUIESCED: u16 = 2;
}

pub mod attribute {
    pub const READ_ONLY: u32 = 1 << 0;
    pub const VOLATILE_CACHE: u32 = 1 << 2;
    pub const FUA: u32 = 1 << 3;
}

/// The low byte of [`Descriptor::operation`], and its flags.
pub mod operation {
    pub const READ: u8 = 0;
    pub const WRITE: u8 = 1;
    pub const FLUSH: u8 = 2;
    pub const DISCARD: u8 = 3;
    pub const WRITE_ZEROES: u8 = 5;

    pub const FUA: u32 = 1 << 13;
    pub const NO_UNMAP: u32 = 1 << 15;
}

/// The results of a queue's commands.
pub mod outcome {
    pub const REQUEST: i32 = 0;
    pub const NEED_GET_DATA: i32 = 1;
    pub const ABORT: i32 = -libc::ENODEV;
}

#[derive(Clone, Copy, Debug)]
pub enum Command {
    GetInfo = 0x02,
    Add = 0x04,
    Delete = 0x05,
    Start = 0x06,
    Stop = 0x07,
    SetParameters = 0x08,
    StartRecovery = 0x10,
    EndRecovery = 0x11,
    GetFeatures = 0x13,
    DeleteWithoutWaiting = 0x14,
    UpdateSize = 0x15,
    Fetch = 0x20,
    CommitAndFetch = 0x21,
    GetData = 0x22,
}

/// How commands are numbered. Linux 6.1 knows only `Plain`, and later kernels may lack it.
#[derive(Clone, Copy, Debug)]
pub enum Encoding {
    Plain,
    Ioctl,
}

impl Encoding {
    pub fn opcode(self, command: Command) -> u32 {
        use Command::*;
        let encode = match (self, command) {
            (Self::Plain, _) => return command as u32,
            (_, GetInfo | GetFeatures | DeleteWithoutWaiting) => opcode::read::<ControlCommand>,
            (_, Fetch | CommitAndFetch | GetData) => opcode::read_write::<QueueCommand>,
            _ => opcode::read_write::<ControlCommand>,
        };
        // The opcode's type differs among C libraries, but it always has 32 bits.
        encode(b'u', command as u8) as _
    }
}

macro_rules! layout {
    ($($(#[$meta:meta])* struct $name:ident: $bytes:literal { $($fields:tt)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $($fields)* }

        const _: () = assert!(size_of::<$name>() == $bytes);
    )*};
}

layout! {
    /// `ublksrv_ctrl_cmd`.
    struct ControlCommand: 32 {
        pub number: u32,
        pub queue: u16,
        pub length: u16,
        pub address: u64,
        pub argument: u64,
        pub unused: u64,
    }

    /// `ublksrv_ctrl_dev_info`.
    struct DeviceInfo: 64 {
        pub queues: u16,
        pub depth: u16,
        pub state: u16,
        pub padding: u16,
        pub max_transfer_bytes: u32,
        pub number: u32,
        pub pid: i32,
        pub more_padding: u32,
        pub features: u64,
        /// `ublksrv_flags`, which the driver stores for the server and does not interpret.
        pub cookie: u64,
        pub unused: [u64; 3],
    }

    /// `ublk_params`, as far as its basic and discard parts.
    struct Parameters: 64 {
        pub length: u32,
        pub parts: u32,
        pub attributes: u32,
        pub logical_shift: u8,
        pub physical_shift: u8,
        pub optimal_shift: u8,
        pub minimum_shift: u8,
        pub max_sectors: u32,
        pub chunk_sectors: u32,
        pub sectors: u64,
        pub boundary_mask: u64,
        pub discard_alignment: u32,
        pub discard_granularity: u32,
        pub max_discard_sectors: u32,
        pub max_zeroes_sectors: u32,
        pub max_discard_segments: u16,
        pub padding: [u16; 3],
    }

    /// `ublksrv_io_desc`: a tag's current request.
    struct Descriptor: 24 {
        pub operation: u32,
        pub sectors: u32,
        pub first_sector: u64,
        pub address: u64,
    }

    /// `ublksrv_io_cmd`.
    struct QueueCommand: 16 {
        pub queue: u16,
        pub tag: u16,
        pub result: i32,
        pub address: u64,
    }
}

impl Parameters {
    pub const BASIC_AND_DISCARD: u32 = 0b11;
}

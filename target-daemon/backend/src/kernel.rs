//! Linux's structures and numbers that no crate has, in the machine's byte order.
//!
//! These numbers are encoded as ioctls are, which differs among architectures. `tests/abi` holds
//! this file against the kernel's headers.

use rustix::ioctl::{Opcode, opcode};
use zerocopy::{FromZeros, Immutable, IntoBytes};

pub(crate) const BLOCK_URING_CMD_DISCARD: u32 = narrow(opcode::none(0x12, 0));
pub(crate) const NVME_IOCTL_ID: u32 = narrow(opcode::none(b'N', 0x40));
pub(crate) const NVME_IOCTL_ADMIN_CMD: u32 = narrow(opcode::read_write::<DriveCommand>(b'N', 0x41));
pub(crate) const NVME_URING_CMD_IO: u32 = narrow(opcode::read_write::<DriveCommand>(b'N', 0x80));

/// An opcode's type differs among architectures, but it always has 32 bits.
const fn narrow(opcode: Opcode) -> u32 {
    opcode as _
}

/// `nvme_passthru_cmd`, and also `nvme_uring_cmd`, in which `result` must be zero.
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct DriveCommand {
    pub opcode: u8,
    pub flags: [u8; 3],
    pub nsid: u32,
    pub dwords_2_3: [u32; 2],
    pub metadata: u64,
    pub data: u64,
    pub metadata_bytes: u32,
    pub data_bytes: u32,
    pub dwords: [u32; 6],
    pub timeout_ms: u32,
    pub result: u32,
}

//! Reads and writes as NVMe commands of our own making, sent past the block layer.
//!
//! Nothing of a host's command is in them. The kernel neither splits nor retries such a command.

use std::os::fd::AsRawFd;

use farblock_nvme::nvm::{BlockRange, Control, IoOpcode};
use io_uring::{opcode, squeue, types};
use rustix::ioctl;
use zerocopy::{FromZeros, Immutable, IntoBytes, little_endian};

use super::operation::Transfer;
use crate::Passthrough;

/// Linux's `struct nvme_uring_cmd`, in the machine's byte order.
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct DriveCommand {
    opcode: u8,
    flags: [u8; 3],
    nsid: u32,
    dwords_2_3: [u32; 2],
    metadata: u64,
    data: u64,
    metadata_bytes: u32,
    data_bytes: u32,
    dwords: [u32; 6],
    timeout_ms: u32,
    reserved: u32,
}

const NVME_URING_CMD_IO: u32 = ioctl::opcode::read_write::<DriveCommand>(b'N', 0x80) as u32;

impl Passthrough {
    /// How much of `bytes` the next command moves.
    pub(super) fn portion(&self, bytes: u32) -> u32 {
        bytes.min(self.transfer_bytes)
    }

    /// The command for the first portion of `transfer`.
    pub(super) fn entry(&self, transfer: Transfer) -> squeue::Entry128 {
        let bytes = self.portion(transfer.bytes);
        let blocks = BlockRange::new(
            transfer.offset / u64::from(self.block_bytes),
            bytes / self.block_bytes,
            Control::new().with_force_unit_access(transfer.durable),
        );
        let dwords: [little_endian::U32; 6] = zerocopy::transmute!(blocks);
        let command = DriveCommand {
            opcode: if transfer.writes { IoOpcode::WRITE } else { IoOpcode::READ }.0,
            nsid: self.nsid,
            data: transfer.memory as u64,
            data_bytes: bytes,
            dwords: dwords.map(u32::from),
            ..DriveCommand::new_zeroed()
        };
        let mut area = [0; 80];
        area[..size_of::<DriveCommand>()].copy_from_slice(command.as_bytes());
        opcode::UringCmd80::new(types::Fd(self.descriptor.as_raw_fd()), NVME_URING_CMD_IO)
            .buf_index(transfer.registered)
            .cmd(area)
            .build()
    }
}

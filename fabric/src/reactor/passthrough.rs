//! Reads and writes as NVMe commands of our own making, sent past the block layer.
//!
//! Nothing of a host's command is in them. The kernel neither splits nor retries such a command.

use std::io;
use std::os::fd::AsRawFd;

use farblock_nvme::nvm::{BlockRange, Control, IoOpcode};
use io_uring::{opcode, squeue, types};
use zerocopy::{FromZeros, IntoBytes, little_endian};

use super::operation::Transfer;
use crate::Passthrough;
use crate::kernel::{DriveCommand, NVME_URING_CMD_IO};

/// Before 6.12, some kernels report success for a command that never reached the drive.
pub(super) fn check_kernel() -> io::Result<()> {
    match is_recent(&rustix::system::uname().release().to_string_lossy()) {
        true => Ok(()),
        false => Err(io::Error::other("it is safe only from Linux 6.12 on")),
    }
}

fn is_recent(release: &str) -> bool {
    let mut numbers =
        release.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    (numbers.next(), numbers.next()) >= (Some(6u32), Some(12))
}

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

#[test]
fn only_kernels_that_report_every_failure_are_trusted() {
    assert!(["6.12.0-rc1", "6.12.122+deb12-amd64", "7.3"].into_iter().all(is_recent));
    assert!(!["6.1.0-40-amd64", "6.8.12", "6.11", "5.15.0", ""].into_iter().any(is_recent));
}

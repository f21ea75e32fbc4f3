//! Reads and writes as NVMe commands of our own making, sent past the block layer.
//!
//! Nothing of a host's command is in them. The kernel neither splits nor retries such a command.
//! Nor does it hold a command's blocks against its buffer: with the wrong size for a block, the drive
//! would go past the end of the buffer, or leave in it what was there before.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use farblock_nvme::nvm::{BlockRange, Control, IoOpcode};
use io_uring::{opcode, squeue, types};
use zerocopy::{FromZeros, IntoBytes, little_endian};

use super::operation::Transfer;
use crate::kernel::{DriveCommand, NVME_URING_CMD_IO};
use crate::{Passthrough, calls};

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
    /// Asks the device which namespace it is, and checks that its blocks have that size and no
    /// metadata. They are the drive's own blocks, not the export's.
    pub fn new(descriptor: OwnedFd, block_bytes: u32, transfer_bytes: u32) -> io::Result<Self> {
        let (nsid, block_bytes) = (calls::namespace_id(descriptor.as_fd())?, block_bytes.max(512));
        // An older kernel is given no command, and may not let this process ask.
        if check_kernel().is_ok() {
            let format = calls::identify(descriptor.as_fd(), nsid)?.format();
            let actual = 1u32.checked_shl(format.block_shift.into());
            if actual != Some(block_bytes) || format.metadata_bytes != 0 {
                return Err(io::Error::other(format!(
                    "the drive is not formatted in plain blocks of {block_bytes} bytes. Run `nvme \
                     ns-rescan`, or export its block device"
                )));
            }
        }
        let blocks = (transfer_bytes / block_bytes).clamp(1, BlockRange::MAX_BLOCKS);
        Ok(Self { descriptor, nsid, block_bytes, transfer_bytes: blocks * block_bytes })
    }

    /// Whether `transfer` is whole blocks, as a command must be.
    pub(super) fn can_move(&self, transfer: &Transfer) -> bool {
        let bytes = u64::from(transfer.bytes);
        bytes > 0 && (transfer.offset | bytes) & u64::from(self.block_bytes - 1) == 0
    }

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

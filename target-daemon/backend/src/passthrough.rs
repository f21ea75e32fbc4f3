//! An NVMe drive, read and written by NVMe commands that go past the block layer.
//!
//! Nothing of a host's command is in them. The kernel neither splits nor retries such a command.
//! Nor does it check a command's blocks against its buffer: with the wrong block size, the drive
//! would go past the end of the buffer, or leave old data in it.
//!
//! What fails is tried once more through the block device, which knows which errors are transient
//! and has other paths. All other operations go through the block device too.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use farblock_fabric::{KeptFile, Ring};
use farblock_nvme::nvm::{BlockRange, Control, IoOpcode};
use io_uring::{opcode, squeue, types};

use rustix::io::Errno;
use zerocopy::{FromZeros, IntoBytes, little_endian};

use crate::backend::{Abilities, Backend};
use crate::block_device::BlockDevice;
use crate::channel::{Channel, CompletionPort};
use crate::in_flight::{InFlight, PassthroughState, Step, Transfer};
use crate::kernel::{DriveCommand, NVME_URING_CMD_IO};
use crate::queued::{Action, Driver};
use crate::{buffered, ioctls};

/// The character device of an NVMe namespace, such as `/dev/ng0n1`, and the drive's limits.
#[derive(Debug)]
pub struct Passthrough {
    file: File,
    pub(crate) nsid: u32,
    block_bytes: u32,
    /// The most that one command moves: whole blocks, and at least one.
    transfer_bytes: u32,
}

impl Passthrough {
    /// Asks the device for its NSID, and checks that its blocks have that size and no metadata.
    /// They are the drive's own blocks, not the export's.
    pub fn new(file: File, block_bytes: u32, transfer_bytes: u32) -> io::Result<Self> {
        let (nsid, block_bytes) = (ioctls::namespace_id(file.as_fd())?, block_bytes.max(512));
        // An older kernel is given no command, and may not let this process ask.
        if is_safe_here() {
            let format = ioctls::identify(file.as_fd(), nsid)?.format();
            let actual = 1u32.checked_shl(format.block_shift.into());
            if actual != Some(block_bytes) || format.metadata_bytes != 0 {
                return Err(io::Error::other(format!(
                    "the drive is not formatted in plain blocks of {block_bytes} bytes. Run `nvme \
                     ns-rescan`, or export its block device"
                )));
            }
        }
        let blocks = (transfer_bytes / block_bytes).clamp(1, BlockRange::MAX_BLOCKS);
        Ok(Self { file, nsid, block_bytes, transfer_bytes: blocks * block_bytes })
    }

    /// The backend that uses this beside `device`, its locked block device.
    pub(crate) fn backend(self, device: BlockDevice) -> Arc<dyn Backend> {
        if is_safe_here() {
            Arc::new(PassthroughDrive { device, character: self.into() })
        } else {
            warn_unused(&io::Error::other("it is safe only from Linux 6.12 on"));
            Arc::new(device)
        }
    }

    /// Whether a command can do the rest of an operation, which must then be whole blocks.
    fn can_transfer(&self, InFlight { offset, length, .. }: &InFlight) -> bool {
        *length > 0 && (offset | length) & u64::from(self.block_bytes - 1) == 0
    }

    fn entry(&self, operation: &InFlight, transfer: Transfer) -> squeue::Entry128 {
        let is_durable = operation.step == Step::Write { durable: true };
        let blocks = BlockRange::new(
            operation.offset / u64::from(self.block_bytes),
            transfer.bytes / self.block_bytes,
            Control::new().with_force_unit_access(is_durable),
        );
        let dwords: [little_endian::U32; 6] = zerocopy::transmute!(blocks);
        let command = DriveCommand {
            opcode: if operation.step == Step::Read { IoOpcode::READ } else { IoOpcode::WRITE }.0,
            nsid: self.nsid,
            data: transfer.memory as u64,
            data_bytes: transfer.bytes,
            dwords: dwords.map(u32::from),
            ..DriveCommand::new_zeroed()
        };
        let mut area = [0; 80];
        area[..size_of::<DriveCommand>()].copy_from_slice(command.as_bytes());
        opcode::UringCmd80::new(types::Fd(self.file.as_raw_fd()), NVME_URING_CMD_IO)
            .buf_index(transfer.fixed_buffer)
            .cmd(area)
            .build()
    }
}

fn is_safe_here() -> bool {
    reports_every_failure(&rustix::system::uname().release().to_string_lossy())
}

/// Before 6.12, some kernels report success for a command that never reached the drive.
fn reports_every_failure(release: &str) -> bool {
    let mut numbers =
        release.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    (numbers.next(), numbers.next()) >= (Some(6u32), Some(12))
}

fn warn_unused(error: &io::Error) {
    tracing::warn!("cannot use NVMe passthrough, so the block device serves instead: {error}");
}

#[derive(Clone, Debug)]
struct PassthroughDrive {
    device: BlockDevice,
    character: Arc<Passthrough>,
}

impl Backend for PassthroughDrive {
    fn abilities(&self) -> Abilities {
        self.device.abilities()
    }

    fn open_channel(&self, port: CompletionPort) -> Box<dyn Channel> {
        let driver = PassthroughDriver {
            drive: self.clone(),
            is_enabled: true,
            kept_file: None,
            failures: 0,
        };
        buffered::channel_for(&self.device.file, driver, port)
    }

    fn bytes(&self) -> io::Result<u64> {
        self.device.bytes()
    }

    fn flush(&self) -> io::Result<()> {
        self.device.flush()
    }

    fn descriptor(&self) -> Option<&Arc<File>> {
        self.device.descriptor()
    }
}

struct PassthroughDriver {
    drive: PassthroughDrive,
    is_enabled: bool,
    /// The block device, on the ring. A command keeps only the character device open, and
    /// can outlive this process. The ring outlives the command, so the ring must keep the lock.
    kept_file: Option<KeptFile>,
    failures: u64,
}

impl PassthroughDriver {
    fn disable(&mut self, error: &io::Error) {
        if std::mem::take(&mut self.is_enabled) {
            warn_unused(error);
        }
    }
}

impl Driver for PassthroughDriver {
    const DISCARD: Step = BlockDevice::DISCARD;

    fn action(&mut self, operation: &mut InFlight, ring: &mut Ring) -> Action {
        if self.is_enabled && self.kept_file.is_none() {
            match ring.keep_open(self.drive.device.file.as_fd()) {
                Ok(kept) => self.kept_file = Some(kept),
                Err(error) => self.disable(&error),
            }
        }
        let character = &self.drive.character;
        if self.is_enabled
            && operation.passthrough == PassthroughState::Allowed
            && let Some(transfer) = operation.transfer(ring)
            && character.can_transfer(operation)
        {
            let bytes = transfer.bytes.min(character.transfer_bytes);
            operation.passthrough = PassthroughState::Running(bytes);
            return Action::Entry(character.entry(operation, Transfer { bytes, ..transfer }));
        }
        self.drive.device.action(operation, ring)
    }

    fn completed(&mut self, operation: &mut InFlight, result: i32) -> Option<Result<(), Errno>> {
        let PassthroughState::Running(bytes) = operation.passthrough else {
            return self.drive.device.completed(operation, result);
        };
        if result == 0 {
            operation.passthrough = PassthroughState::Allowed;
            return operation.advance(bytes as i32);
        }
        if [libc::EACCES, libc::EPERM, libc::ENOTTY, libc::EOPNOTSUPP].contains(&-result) {
            self.disable(&io::Error::from_raw_os_error(-result));
        }
        self.failures += 1;
        if self.is_enabled && self.failures.is_power_of_two() {
            tracing::warn!(
                "NVMe passthrough failed with {result}, {} so far. The block device is tried instead",
                self.failures
            );
        }
        operation.passthrough = PassthroughState::Failed;
        None
    }
}

#[test]
fn only_kernels_that_report_every_failure_are_trusted() {
    assert!(["6.12.0-rc1", "6.12.122+deb12-amd64", "7.3"].into_iter().all(reports_every_failure));
    assert!(
        !["6.1.0-40-amd64", "6.8.12", "6.11", "5.15.0", ""].into_iter().any(reports_every_failure)
    );
}

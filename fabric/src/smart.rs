//! The SMART log of a local NVMe drive.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use farblock_nvme::ALL_NAMESPACES;
use farblock_nvme::admin::AdminOpcode;
use farblock_nvme::log::{Health, LogId};
use rustix::ioctl;
use zerocopy::{FromZeros, IntoBytes};

/// Linux's `struct nvme_passthru_cmd`, in the machine's byte order.
#[derive(FromZeros)]
#[repr(C)]
struct AdminCommand {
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
    result: u32,
}

const _: () = assert!(size_of::<AdminCommand>() == 72);

const NVME_IOCTL_ADMIN_CMD: ioctl::Opcode = ioctl::opcode::read_write::<AdminCommand>(b'N', 0x41);

/// Asks the whole drive behind an NVMe block or character device. That takes `CAP_SYS_ADMIN`.
///
/// It blocks for as long as the drive takes. The kernel's own time limit is kept, because the
/// kernel resets a drive that misses one.
pub fn read(device: BorrowedFd<'_>) -> io::Result<Health> {
    let mut health = Health::default();
    let bytes = size_of::<Health>() as u32;
    let mut command = AdminCommand {
        opcode: AdminOpcode::GET_LOG_PAGE.0,
        nsid: ALL_NAMESPACES,
        data: health.as_mut_bytes().as_mut_ptr() as u64,
        data_bytes: bytes,
        dwords: [u32::from(LogId::HEALTH.0) | (bytes / 4 - 1) << 16, 0, 0, 0, 0, 0],
        ..AdminCommand::new_zeroed()
    };
    // SAFETY: the request writes to `command` and to the bytes of `health` that it names, for which
    // any value is valid, and it is over when this returns.
    let status =
        unsafe { libc::ioctl(device.as_raw_fd(), NVME_IOCTL_ADMIN_CMD as _, &raw mut command) };
    match status {
        0 => Ok(health),
        1.. => Err(io::Error::other(format!("the drive answered with status {status:#x}"))),
        _ => Err(io::Error::last_os_error()),
    }
}

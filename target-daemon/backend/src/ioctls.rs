//! The ioctls for which no crate has a safe form. Each blocks until it is done.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use farblock_nvme::admin::{AdminOpcode, Subject};
use farblock_nvme::log::{Health, LogId};
use farblock_nvme::{ALL_NAMESPACES, identify};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::kernel::{DriveCommand, NVME_IOCTL_ADMIN_CMD, NVME_IOCTL_ID};

fn checked(code: c_int) -> io::Result<u32> {
    u32::try_from(code).map_err(|_| io::Error::last_os_error())
}

/// Discards a range of a block device. It blocks for as long as the device takes.
pub(crate) fn discard(device: BorrowedFd<'_>, offset: u64, length: u64) -> rustix::io::Result<()> {
    const BLKDISCARD: rustix::ioctl::Opcode = rustix::ioctl::opcode::none(0x12, 119);
    // SAFETY: this request reads two 64-bit numbers.
    unsafe {
        rustix::ioctl::ioctl(device, rustix::ioctl::Setter::<BLKDISCARD, _>::new([offset, length]))
    }
}

/// The ID of the namespace behind an NVMe block or character device.
pub(crate) fn namespace_id(device: BorrowedFd<'_>) -> io::Result<u32> {
    // SAFETY: this request takes no argument, and answers with its return value.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), NVME_IOCTL_ID as _, 0) })
}

/// The SMART log of the whole drive behind an NVMe block or character device. That takes
/// `CAP_SYS_ADMIN`.
///
/// It blocks for as long as the drive takes. The kernel's own time limit is kept, because the
/// kernel resets a drive that misses one.
pub(crate) fn health_log(device: BorrowedFd<'_>) -> io::Result<Health> {
    let dword = u32::from(LogId::HEALTH.0) | (size_of::<Health>() as u32 / 4 - 1) << 16;
    // SAFETY: the command names the size of the log.
    unsafe { admin_command(device, AdminOpcode::GET_LOG_PAGE, ALL_NAMESPACES, dword) }
}

/// Identify Namespace. From Linux 6.2 on it takes no privilege.
pub(crate) fn identify(device: BorrowedFd<'_>, nsid: u32) -> io::Result<identify::Namespace> {
    const { assert!(size_of::<identify::Namespace>() == identify::BYTES) };
    // SAFETY: every answer to Identify has that size.
    unsafe { admin_command(device, AdminOpcode::IDENTIFY, nsid, Subject::NAMESPACE.0.into()) }
}

/// Sends an admin command whose only argument is dword 10.
///
/// # Safety
/// It must make the drive write no more than one `T`. The kernel does not check that.
unsafe fn admin_command<T: FromBytes + IntoBytes>(
    device: BorrowedFd<'_>,
    opcode: AdminOpcode,
    nsid: u32,
    dword: u32,
) -> io::Result<T> {
    let mut answer = T::new_zeroed();
    let mut command = DriveCommand {
        opcode: opcode.0,
        nsid,
        data: answer.as_mut_bytes().as_mut_ptr() as u64,
        data_bytes: size_of::<T>() as u32,
        dwords: [dword, 0, 0, 0, 0, 0],
        ..DriveCommand::new_zeroed()
    };
    // SAFETY: the request writes to `command` and to `answer`, for which any bytes are valid.
    let status =
        unsafe { libc::ioctl(device.as_raw_fd(), NVME_IOCTL_ADMIN_CMD as _, &raw mut command) };
    match checked(status)? {
        0 => Ok(answer),
        status => Err(io::Error::other(format!("the drive answered with status {status:#x}"))),
    }
}

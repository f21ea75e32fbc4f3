//! Why a drive or file cannot be exported.

use std::io;

use super::users::User;

/// Why a path is not served. Each message follows `cannot export PATH: `.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("it does not exist. Check the path, or give --size or `size` to create a file")]
    Missing,
    #[error("its folder does not exist. Check the path, or create the folder")]
    NoFolder,
    #[error("there is no such device, and no file is created in /dev. Check the path")]
    NoDevice,
    #[error("it is a link to something that does not exist. Attach the drive, or mend the link")]
    DanglingLink,
    #[error("it is {0}. Give a block device, such as /dev/nvme0n1, or a regular file")]
    WrongKind(&'static str),
    #[error(
        "it has no block device, so Linux cannot use its format. Erase it with `nvme format` to \
         one that has no metadata"
    )]
    NoBlockDevice,
    #[error("permission denied. Run as a user who may read and write it")]
    Denied,
    #[error("it is read-only. Make it writable, or set read_only = true")]
    ReadOnly,
    #[error("it is a DRBD device that is not primary here. Make it primary first")]
    Secondary,
    #[error("it is zoned, so it can be written only in sequence. Use a conventional drive")]
    Zoned,
    #[error(
        "it is formatted with metadata. Use another drive, or erase this one with `nvme format` \
         to a format that has none"
    )]
    Metadata,
    #[error(
        "it holds {bytes} bytes, less than one block of {block_bytes}. An existing file is never \
         resized: enlarge it with truncate(1), or remove it and give a size"
    )]
    TooSmall { bytes: u64, block_bytes: u32 },
    #[error(
        "it cannot do I/O in blocks of {wanted} bytes, as its own have {least}. Set block_size \
         to {least} or more"
    )]
    BlockTooSmall { wanted: u32, least: u32 },
    #[error("it is already exported as {0}, which is or overlaps the same drive. Remove one")]
    Twice(String),
    #[error(
        "it is already exported by the target with process ID {pid}. To move it here, first run \
         `farblockd ana inaccessible --group {group}` on that one. To start on standby, give every \
         listener inaccessible = [{group}]"
    )]
    ActiveElsewhere { pid: u32, group: u32 },
    #[error("{0}")]
    InUse(User),
    #[error(
        "it is still in use after {0} s. Either the drive has stalled on a dead process's writes, \
         or something out of sight holds it. See `dmesg`, and `fuser -v` as root"
    )]
    StillHeld(u64),
    #[error("it was replaced while it was being opened. Try again")]
    Replaced,
    #[error("the kernel does not describe it in /sys/dev/block. Mount sysfs at /sys")]
    NoSysfs,
    #[error("{0}")]
    Io(io::Error),
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Missing,
            io::ErrorKind::PermissionDenied => Self::Denied,
            io::ErrorKind::ReadOnlyFilesystem => Self::ReadOnly,
            _ if error.raw_os_error() == Some(libc::EMEDIUMTYPE) => Self::Secondary,
            _ => Self::Io(error),
        }
    }
}

impl From<rustix::io::Errno> for Refusal {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}

//! The kernel's FUSE messages, as `linux/fuse.h` has them. Only those that the mount uses are here.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const FUSE_LOOKUP: u32 = 1;
pub const FUSE_FORGET: u32 = 2;
pub const FUSE_GETATTR: u32 = 3;
pub const FUSE_SETATTR: u32 = 4;
pub const FUSE_SYMLINK: u32 = 6;
pub const FUSE_MKNOD: u32 = 8;
pub const FUSE_MKDIR: u32 = 9;
pub const FUSE_UNLINK: u32 = 10;
pub const FUSE_RENAME: u32 = 12;
pub const FUSE_LINK: u32 = 13;
pub const FUSE_OPEN: u32 = 14;
pub const FUSE_READ: u32 = 15;
pub const FUSE_WRITE: u32 = 16;
pub const FUSE_STATFS: u32 = 17;
pub const FUSE_RELEASE: u32 = 18;
pub const FUSE_FSYNC: u32 = 20;
pub const FUSE_FLUSH: u32 = 25;
pub const FUSE_OPENDIR: u32 = 27;
pub const FUSE_READDIR: u32 = 28;
pub const FUSE_RELEASEDIR: u32 = 29;
pub const FUSE_DESTROY: u32 = 38;
pub const FUSE_BATCH_FORGET: u32 = 42;
pub const FUSE_FALLOCATE: u32 = 43;
pub const FUSE_RENAME2: u32 = 45;

pub const FUSE_ROOT_ID: u64 = 1;

pub const FATTR_MODE: u32 = 1 << 0;
pub const FATTR_UID: u32 = 1 << 1;
pub const FATTR_GID: u32 = 1 << 2;
pub const FATTR_SIZE: u32 = 1 << 3;

pub const FOPEN_DIRECT_IO: u32 = 1 << 0;
pub const FOPEN_NOFLUSH: u32 = 1 << 5;
pub const FOPEN_PARALLEL_DIRECT_WRITES: u32 = 1 << 6;

pub const FUSE_WRITE_CACHE: u32 = 1 << 0;
/// `FUSE_READ_LOCKOWNER` has the same value.
pub const FUSE_WRITE_LOCKOWNER: u32 = 1 << 1;

macro_rules! messages {
    ($($(#[$doc:meta])* struct $name:ident { $($field:ident: $kind:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $kind,)*
        }
    )*};
}

messages! {
    struct InHeader {
        len: u32, opcode: u32, unique: u64, nodeid: u64, uid: u32, gid: u32, pid: u32, padding: u32,
    }
    struct OutHeader { len: u32, error: i32, unique: u64, }
    struct Attr {
        ino: u64, size: u64, blocks: u64, atime: u64, mtime: u64, ctime: u64,
        atimensec: u32, mtimensec: u32, ctimensec: u32,
        mode: u32, nlink: u32, uid: u32, gid: u32, rdev: u32, blksize: u32, flags: u32,
    }
    /// Its times of validity stay 0, since the target may change a name or a size at any time.
    struct EntryOut { nodeid: u64, generation: u64, valid: [u64; 3], attr: Attr, }
    struct AttrOut { valid: [u64; 2], attr: Attr, }
    struct SetattrIn {
        valid: u32, padding: u32, fh: u64, size: u64, lock_owner: u64, times: [u32; 9],
        mode: u32, unused4: u32, uid: u32, gid: u32, unused5: u32,
    }
    struct OpenIn { flags: u32, open_flags: u32, }
    struct OpenOut { fh: u64, open_flags: u32, padding: u32, }
    struct ReleaseIn { fh: u64, flags: u32, release_flags: u32, lock_owner: u64, }
    struct FlushIn { fh: u64, unused: u32, padding: u32, lock_owner: u64, }
    /// Both `fuse_write_in` and `fuse_read_in`.
    struct TransferIn {
        fh: u64, offset: u64, size: u32, transfer_flags: u32, lock_owner: u64,
        flags: u32, padding: u32,
    }
    struct WriteOut { size: u32, padding: u32, }
    struct FallocateIn { fh: u64, offset: u64, length: u64, mode: i32, padding: u32, }
    struct Kstatfs {
        blocks: u64, bfree: u64, bavail: u64, files: u64, ffree: u64,
        bsize: u32, namelen: u32, frsize: u32, padding: u32, spare: [u32; 6],
    }
    /// The name follows, padded to a multiple of 8 bytes.
    struct Dirent { ino: u64, off: u64, namelen: u32, kind: u32, }
}

impl TransferIn {
    /// The owner of the caller's table of descriptors. Only direct I/O has one.
    pub fn owner(&self) -> Option<u64> {
        (self.transfer_flags & FUSE_WRITE_LOCKOWNER != 0).then_some(self.lock_owner)
    }
}

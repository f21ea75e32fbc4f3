//! Prints, as C's static assertions, what Farblock's bindings take for granted on the architecture
//! that this was built for. `scripts/cross` gives them to that architecture's C compiler.

// These are the product's own files, which their crates keep private.
#[path = "../../../initiator/fuse/src/abi.rs"]
#[expect(dead_code, reason = "only its layouts and numbers are used")]
mod fuse;
#[path = "../../../target-daemon/backend/src/kernel.rs"]
mod kernel;
#[path = "../../../initiator/ublk/src/abi.rs"]
mod ublk;
#[allow(warnings, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]
#[path = "../../../fabric/src/rdma/verbs/sys.rs"]
mod verbs;

use std::fmt::Display;
use std::mem::offset_of;

const PREAMBLE: &str = "\
#include <errno.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <rdma/rdma_cma.h>
#include <linux/blkdev.h>
#include <linux/fuse.h>
#include <linux/nvme_ioctl.h>
#include <linux/ublk_cmd.h>

#define END(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

/* From Linux 6.16. With older headers only the encoding is checked. */
#ifndef UBLK_U_CMD_UPDATE_SIZE
#define UBLK_U_CMD_UPDATE_SIZE _IOWR('u', 0x15, struct ublksrv_ctrl_cmd)
#endif

/* From Linux 6.2. */
#ifndef FOPEN_PARALLEL_DIRECT_WRITES
#define FOPEN_PARALLEL_DIRECT_WRITES (1 << 6)
#endif
";

fn equal(c: &str, rust: impl Display) {
    println!("_Static_assert(({c}) == {rust}LL, \"Rust has {rust} for {c}\");");
}

fn size_of_field<Whole, Field>(_: fn(&Whole) -> *const Field) -> usize {
    size_of::<Field>()
}

/// The two types have one size and alignment.
macro_rules! whole {
    ($rust:ty, $c:literal) => {
        equal(concat!("sizeof(", $c, ")"), size_of::<$rust>());
        equal(concat!("_Alignof(", $c, ")"), align_of::<$rust>());
    };
}

/// A field in Rust covers the same bytes as one in C, or as a run from one to another.
macro_rules! field {
    ($rust:ty, $c:literal, $($path:ident).+, $only:literal) => {
        field!($rust, $c, $($path).+, $only $only)
    };
    ($rust:ty, $c:literal, $($path:ident).+, $first:literal $last:literal) => {
        let start = offset_of!($rust, $($path).+);
        #[allow(unsafe_code, unused_unsafe)]
        // SAFETY: it is never called, and would read nothing.
        let bytes = size_of_field(|it: &$rust| unsafe { &raw const it.$($path).+ });
        equal(concat!("offsetof(", $c, ", ", $first, ")"), start);
        equal(concat!("END(", $c, ", ", $last, ")"), start + bytes);
    };
}

/// The fields of a structure. It doesn't compile unless each is paired or named as padding.
macro_rules! fields {
    ($rust:path, $c:literal, $($name:ident: $($theirs:literal)..=+),+ $(; $padding:ident)?) => {
        let _ = |$rust { $($name: _,)+ $($padding: _)? }| ();
        $(field!($rust, $c, $name, $($theirs)+);)+
    };
}

fn main() {
    println!("{PREAMBLE}");
    include!(concat!(env!("OUT_DIR"), "/verbs.rs"));
    drives();
    fuse_numbers();
    fuse_messages();
    ublk_numbers();
    ublk_commands();
    ublk_structures();
}

fn drives() {
    equal("BLOCK_URING_CMD_DISCARD", kernel::BLOCK_URING_CMD_DISCARD);
    equal("NVME_IOCTL_ID", kernel::NVME_IOCTL_ID);
    equal("NVME_IOCTL_ADMIN_CMD", kernel::NVME_IOCTL_ADMIN_CMD);
    equal("NVME_URING_CMD_IO", kernel::NVME_URING_CMD_IO);
    macro_rules! command {
        ($c:literal, $last:literal) => {
            whole!(kernel::DriveCommand, $c);
            fields! {
                kernel::DriveCommand, $c,
                opcode: "opcode", flags: "flags"..="rsvd1", nsid: "nsid", dwords_2_3: "cdw2"..="cdw3",
                metadata: "metadata", data: "addr", metadata_bytes: "metadata_len",
                data_bytes: "data_len", dwords: "cdw10"..="cdw15", timeout_ms: "timeout_ms",
                result: $last
            }
        };
    }
    command!("struct nvme_passthru_cmd", "result");
    command!("struct nvme_uring_cmd", "rsvd2");
}

fn ublk_numbers() {
    use ublk::{attribute, feature, operation, outcome, state};
    equal("UBLK_MAX_QUEUE_DEPTH", ublk::MAX_DEPTH);
    equal("UBLK_F_NEED_GET_DATA", feature::NEED_GET_DATA);
    equal("UBLK_F_USER_RECOVERY", feature::USER_RECOVERY);
    equal("UBLK_F_USER_RECOVERY_REISSUE", feature::USER_RECOVERY_REISSUE);
    println!("#ifdef UBLK_F_UPDATE_SIZE");
    equal("UBLK_F_UPDATE_SIZE", feature::UPDATE_SIZE);
    println!("#endif");
    equal("UBLK_S_DEV_DEAD", state::DEAD);
    equal("UBLK_S_DEV_QUIESCED", state::QUIESCED);
    equal("UBLK_ATTR_READ_ONLY", attribute::READ_ONLY);
    equal("UBLK_ATTR_VOLATILE_CACHE", attribute::VOLATILE_CACHE);
    equal("UBLK_ATTR_FUA", attribute::FUA);
    equal("UBLK_IO_OP_READ", operation::READ);
    equal("UBLK_IO_OP_WRITE", operation::WRITE);
    equal("UBLK_IO_OP_FLUSH", operation::FLUSH);
    equal("UBLK_IO_OP_DISCARD", operation::DISCARD);
    equal("UBLK_IO_OP_WRITE_ZEROES", operation::WRITE_ZEROES);
    equal("UBLK_IO_F_FUA", operation::FUA);
    equal("UBLK_IO_F_NOUNMAP", operation::NO_UNMAP);
    equal("UBLK_IO_RES_OK", outcome::REQUEST);
    equal("UBLK_IO_RES_NEED_GET_DATA", outcome::NEED_GET_DATA);
    equal("UBLK_IO_RES_ABORT", outcome::ABORT);
    equal("UBLK_PARAM_TYPE_BASIC | UBLK_PARAM_TYPE_DISCARD", ublk::Parameters::BASIC_AND_DISCARD);
    // The header has no name for it.
    let _ = ublk::SECTOR_BYTES;
}

fn ublk_commands() {
    use ublk::{Command, Encoding};
    macro_rules! verbs {
        ($($verb:ident: $c:literal,)+) => {
            let _ = |verb| match verb { $(Command::$verb)|+ => () };
            $(
                equal(concat!("UBLK_U_", $c), Encoding::Ioctl.opcode(Command::$verb));
                equal(concat!("_IOC_NR(UBLK_U_", $c, ")"), Encoding::Plain.opcode(Command::$verb));
            )+
        };
    }
    verbs! {
        GetInfo: "CMD_GET_DEV_INFO",
        Add: "CMD_ADD_DEV",
        Delete: "CMD_DEL_DEV",
        Start: "CMD_START_DEV",
        Stop: "CMD_STOP_DEV",
        SetParameters: "CMD_SET_PARAMS",
        StartRecovery: "CMD_START_USER_RECOVERY",
        EndRecovery: "CMD_END_USER_RECOVERY",
        GetFeatures: "CMD_GET_FEATURES",
        DeleteWithoutWaiting: "CMD_DEL_DEV_ASYNC",
        UpdateSize: "CMD_UPDATE_SIZE",
        Fetch: "IO_FETCH_REQ",
        CommitAndFetch: "IO_COMMIT_AND_FETCH_REQ",
        GetData: "IO_NEED_GET_DATA",
    }
}

fn ublk_structures() {
    whole!(ublk::ControlCommand, "struct ublksrv_ctrl_cmd");
    fields! {
        ublk::ControlCommand, "struct ublksrv_ctrl_cmd",
        number: "dev_id", queue: "queue_id", length: "len", address: "addr", argument: "data",
        unused: "dev_path_len"..="reserved"
    }
    whole!(ublk::DeviceInfo, "struct ublksrv_ctrl_dev_info");
    fields! {
        ublk::DeviceInfo, "struct ublksrv_ctrl_dev_info",
        queues: "nr_hw_queues", depth: "queue_depth", state: "state", padding: "pad0",
        max_transfer_bytes: "max_io_buf_bytes", number: "dev_id", pid: "ublksrv_pid",
        more_padding: "pad1", features: "flags", cookie: "ublksrv_flags",
        unused: "owner_uid"..="reserved2"
    }
    // Ours stops after the discard part, and its padding lies over a part that it never announces.
    fields! {
        ublk::Parameters, "struct ublk_params",
        length: "len", parts: "types", attributes: "basic.attrs",
        logical_shift: "basic.logical_bs_shift", physical_shift: "basic.physical_bs_shift",
        optimal_shift: "basic.io_opt_shift", minimum_shift: "basic.io_min_shift",
        max_sectors: "basic.max_sectors", chunk_sectors: "basic.chunk_sectors",
        sectors: "basic.dev_sectors", boundary_mask: "basic.virt_boundary_mask",
        discard_alignment: "discard.discard_alignment",
        discard_granularity: "discard.discard_granularity",
        max_discard_sectors: "discard.max_discard_sectors",
        max_zeroes_sectors: "discard.max_write_zeroes_sectors",
        max_discard_segments: "discard.max_discard_segments"; padding
    }
    whole!(ublk::Descriptor, "struct ublksrv_io_desc");
    fields! {
        ublk::Descriptor, "struct ublksrv_io_desc",
        operation: "op_flags", sectors: "nr_sectors", first_sector: "start_sector", address: "addr"
    }
    whole!(ublk::QueueCommand, "struct ublksrv_io_cmd");
    fields! {
        ublk::QueueCommand, "struct ublksrv_io_cmd",
        queue: "q_id", tag: "tag", result: "result", address: "addr"
    }
}

fn fuse_numbers() {
    macro_rules! same {
        ($($name:ident)*) => { $(equal(stringify!($name), fuse::$name);)* };
    }
    same! {
        FUSE_LOOKUP FUSE_FORGET FUSE_GETATTR FUSE_SETATTR FUSE_SYMLINK FUSE_MKNOD FUSE_MKDIR
        FUSE_UNLINK FUSE_RENAME FUSE_LINK FUSE_OPEN FUSE_READ FUSE_WRITE FUSE_STATFS FUSE_RELEASE
        FUSE_FSYNC FUSE_FLUSH FUSE_OPENDIR FUSE_READDIR FUSE_RELEASEDIR FUSE_DESTROY
        FUSE_BATCH_FORGET FUSE_FALLOCATE FUSE_RENAME2 FUSE_ROOT_ID FATTR_MODE FATTR_UID FATTR_GID
        FATTR_SIZE FOPEN_DIRECT_IO FOPEN_NOFLUSH FOPEN_PARALLEL_DIRECT_WRITES FUSE_WRITE_CACHE
        FUSE_WRITE_LOCKOWNER
    }
    equal("FUSE_READ_LOCKOWNER", fuse::FUSE_WRITE_LOCKOWNER);
}

fn fuse_messages() {
    macro_rules! same {
        ($($rust:ident $c:literal: $($name:ident)*;)*) => {$(
            whole!(fuse::$rust, $c);
            $(equal(
                concat!("offsetof(", $c, ", ", stringify!($name), ")"),
                offset_of!(fuse::$rust, $name),
            );)*
        )*};
    }
    same! {
        InHeader "struct fuse_in_header": opcode unique nodeid pid;
        OutHeader "struct fuse_out_header": len error unique;
        Attr "struct fuse_attr": ino size blocks atime mtime ctime atimensec mtimensec ctimensec
            mode nlink uid gid blksize;
        EntryOut "struct fuse_entry_out": nodeid attr;
        AttrOut "struct fuse_attr_out": attr;
        SetattrIn "struct fuse_setattr_in": valid size mode uid gid;
        OpenIn "struct fuse_open_in": flags;
        OpenOut "struct fuse_open_out": fh open_flags;
        ReleaseIn "struct fuse_release_in": fh;
        FlushIn "struct fuse_flush_in": fh lock_owner;
        TransferIn "struct fuse_read_in": fh offset size lock_owner flags;
        TransferIn "struct fuse_write_in": fh offset size lock_owner flags;
        WriteOut "struct fuse_write_out": size;
        FallocateIn "struct fuse_fallocate_in": offset length mode;
        Kstatfs "struct fuse_kstatfs": blocks files bsize namelen frsize;
        Dirent "struct fuse_dirent": ino off namelen;
    }
}

//! fio on `farblock mount`, and on a FUSE file system with the same settings that does nothing.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};
use std::{fs, io, thread};

use anyhow::{Context, Result};
use fuser::{
    Config, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEntry, ReplyOpen, ReplyWrite,
    Request, WriteFlags,
};

use crate::targets::HOST;
use crate::work::{Sample, Work};
use crate::{Setup, loads};

fn folder(setup: &Setup) -> io::Result<PathBuf> {
    let folder = setup.scratch.path().join("mount");
    fs::create_dir_all(&folder).map(|()| folder)
}

pub fn mount(setup: &Setup, work: &Work, port: u16) -> Result<Sample> {
    let folder = folder(setup)?;
    let farblock = || Command::new(setup.arguments.binaries.join("farblock"));
    let arguments = ["mount", "--background", "--host-nqn", HOST, &setup.namespace(port)];
    loads::output(farblock().args(arguments).arg(&folder))?;
    let sample = fs::read_dir(&folder)?.next().context("the mount is empty");
    let sample = sample.and_then(|file| loads::fio_on_fuse(setup, work, &file?.path()));
    loads::output(farblock().arg("disconnect").arg(&folder))?;
    sample
}

pub fn empty(setup: &Setup, work: &Work) -> Result<Sample> {
    let (folder, mut config) = (folder(setup)?, Config::default());
    config.n_threads = Some(thread::available_parallelism()?.get().min(4));
    let empty = Empty { bytes: setup.namespace_bytes(work.backend), data: vec![0; 1 << 20] };
    let session = fuser::spawn_mount(empty, &folder, &config).context("cannot mount with FUSE")?;
    let sample = loads::fio_on_fuse(setup, work, &folder.join("file"));
    session.umount_and_join()?;
    sample
}

/// Every name is the same file, which reads as zeroes and forgets what is written.
struct Empty {
    bytes: u64,
    data: Vec<u8>,
}

impl Empty {
    fn attributes(&self, ino: INodeNo) -> FileAttr {
        FileAttr {
            ino,
            size: self.bytes,
            blocks: 0,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: if ino == INodeNo::ROOT { FileType::Directory } else { FileType::RegularFile },
            perm: 0o777,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        }
    }
}

const TTL: Duration = Duration::from_secs(3600);

impl fuser::Filesystem for Empty {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let accepted = config.add_capabilities(InitFlags::FUSE_ASYNC_DIO).is_ok()
            && config.set_max_background(512).is_ok();
        accepted.then_some(()).ok_or_else(|| io::Error::other("FUSE refused the mount's limits"))
    }

    fn lookup(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        reply.entry(&TTL, &self.attributes(INodeNo(2)), Generation(0));
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&TTL, &self.attributes(inode));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let flags = FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES;
        reply.opened(FileHandle(0), flags);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: u64,
        length: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        reply.data(&self.data[..length as usize]);
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        reply.written(data.len() as u32);
    }
}

//! The connection to the kernel: reading its requests, and answering them.
//!
//! `fuser` mounts, settles the terms and unmounts. It can serve requests only on threads that do
//! nothing else, so they are read here.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use farblock_core::frontend::{MAX_CHILD_IO_BYTES, lock};
use fuser::{Config, InitFlags, KernelConfig, MountOption, Notifier, Session, SessionACL};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{InHeader, OutHeader};
use crate::{SOURCE, Settings};

/// Room for the largest request.
pub const REQUEST_BYTES: usize = MAX_CHILD_IO_BYTES + 4096;

/// How many asynchronous requests the kernel may have outstanding. Any other request has a thread
/// that waits for it, so the mount needs no bound of its own.
const MAX_BACKGROUND: u16 = 512;

type OnEnded = Box<dyn FnOnce(io::Result<()>) + Send>;

pub struct Device {
    file: OwnedFd,
    pub notifier: Notifier,
    /// A file that is open for direct I/O can have a shared mapping.
    pub has_shared_mappings: bool,
    /// `None` once the connection has ended.
    session: Mutex<Option<(Session<Terms>, OnEnded)>>,
}

struct Terms {
    /// First whether they are wanted, and then whether the kernel has agreed.
    shared_mappings: Arc<AtomicBool>,
}

impl fuser::Filesystem for Terms {
    fn init(&mut self, _: &fuser::Request, config: &mut KernelConfig) -> io::Result<()> {
        // ATOMIC_O_TRUNC is left out, so that an open with O_TRUNC comes as SETATTR and fails.
        let mut flags = InitFlags::FUSE_ASYNC_DIO | InitFlags::FUSE_PARALLEL_DIROPS;
        flags.set(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP, self.shared_mappings.load(Relaxed));
        flags &= config.capabilities();
        self.shared_mappings.store(flags.contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP), Relaxed);
        let accepted = config.add_capabilities(flags).is_ok()
            && config.set_max_write(MAX_CHILD_IO_BYTES as u32).is_ok()
            && config.set_max_background(MAX_BACKGROUND).is_ok();
        accepted.then_some(()).ok_or_else(|| io::Error::other("FUSE refused the mount's limits"))
    }
}

/// What a read from the device has found.
pub enum Received<'a> {
    /// A request, and what follows its header.
    Request(InHeader, &'a [u8]),
    Nothing,
    /// The folder has been unmounted, or the connection has failed.
    Ended,
}

impl Device {
    /// Mounts on `folder`. The thread that first finds the connection ended calls `ended`.
    pub fn mount(
        folder: &Path,
        settings: &Settings,
        allows_shared_mappings: bool,
        ended: OnEnded,
    ) -> io::Result<Arc<Self>> {
        let mut config = Config::default();
        config.acl = if settings.allow_other { SessionACL::All } else { SessionACL::Owner };
        config.mount_options = vec![
            MountOption::FSName(SOURCE.into()),
            MountOption::DefaultPermissions,
            MountOption::NoAtime,
            if settings.read_only { MountOption::RO } else { MountOption::RW },
        ];
        let shared_mappings = Arc::new(AtomicBool::new(allows_shared_mappings));
        let session =
            Session::new(Terms { shared_mappings: shared_mappings.clone() }, folder, &config)?;
        let has_shared_mappings = shared_mappings.load(Relaxed);
        let (file, notifier) = (session.as_fd().try_clone_to_owned()?, session.notifier());
        rustix::io::ioctl_fionbio(&file, true)?;
        Ok(Arc::new(Self {
            file,
            notifier,
            has_shared_mappings,
            session: Some((session, ended)).into(),
        }))
    }

    /// Takes the next request, without waiting. `buffer` has [`REQUEST_BYTES`].
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Received<'a> {
        let outcome = match rustix::io::read(&self.file, &mut *buffer) {
            Ok(bytes) => match InHeader::read_from_prefix(&buffer[..bytes]) {
                Ok((header, rest)) => return Received::Request(header, rest),
                Err(_) => Err(io::ErrorKind::UnexpectedEof.into()),
            },
            // ENOENT is for a request whose caller has just been killed.
            Err(Errno::AGAIN | Errno::INTR | Errno::NOENT) => return Received::Nothing,
            Err(Errno::NODEV) => Ok(()),
            Err(errno) => Err(errno.into()),
        };
        if let Some((session, ended)) = lock(&self.session).take() {
            drop(session);
            ended(outcome);
        }
        Received::Ended
    }

    /// Answers the request `unique`.
    pub fn reply(&self, unique: u64, outcome: Result<&[u8], Errno>) {
        let (error, body) = outcome.map_or_else(|it| (-it.raw_os_error(), &[][..]), |it| (0, it));
        let header = OutHeader { len: (size_of::<OutHeader>() + body.len()) as u32, error, unique };
        // It fails only if nobody waits for the answer any more.
        _ = rustix::io::writev(&self.file, &[header.as_bytes(), body].map(IoSlice::new));
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

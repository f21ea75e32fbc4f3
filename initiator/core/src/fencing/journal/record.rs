//! The files of the journal. One process writes each, and any may read it.
//!
//! A record starts with a [`Header`]. Its owner has a write lock on it, which no other user can
//! take, so a record without that lock has been abandoned.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use farblock_fabric::fork::Uninherited;
use memmap2::{Advice, MmapRaw};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::mapping::words;
use crate::types::{NamespaceDigest, Uuid};

const MAGIC: [u8; 8] = *b"FarbJnl1";

/// Set in [`Record::users`] once the record has been removed.
const RETIRED: u64 = 1 << 63;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    /// Shows that the owner knows the namespace's identifier.
    proof: [u8; 16],
    /// Shows that it has the host's key too.
    proof_with_key: [u8; 16],
}

/// What follows the header. Its text is the suffix of the file's name, which other versions read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
pub(super) enum Kind {
    /// A controller that writes.
    #[strum(serialize = "lease")]
    Lease,
    /// The ranges that a process is writing.
    #[strum(serialize = "ranges")]
    Ranges,
}

/// A record's file name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[display("farblock-{topic:032x}-{process:016x}-{serial}.{kind}")]
pub(super) struct Name {
    /// See [`Credentials::topic`].
    pub topic: u128,
    /// A random number for the owner, since process IDs repeat across containers.
    pub process: u64,
    pub serial: u64,
    pub kind: Kind,
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let (numbers, kind) = text.strip_prefix("farblock-")?.split_once('.')?;
        let (topic, rest) = numbers.split_once('-')?;
        let (process, serial) = rest.split_once('-')?;
        Some(Self {
            topic: u128::from_str_radix(topic, 16).ok()?,
            process: u64::from_str_radix(process, 16).ok()?,
            serial: serial.parse().ok()?,
            kind: kind.parse().ok()?,
        })
    }
}

/// What it takes to write to a namespace. A user who has this could destroy the data anyway, so
/// that user's records are trusted.
#[derive(Clone)]
pub(super) struct Credentials {
    pub namespace: NamespaceDigest,
    /// A digest of the host's key, if it uses one, and during a rotation of its old key.
    pub keys: Vec<Uuid>,
}

impl Credentials {
    /// The namespace's part of a file name, which does not give its identifier away.
    pub fn topic(&self) -> u128 {
        Uuid::new_v5(&self.namespace.0, b"topic").as_u128()
    }

    /// A proof is good for one inode, so that a copy of a record proves nothing.
    fn proof(&self, inode: u64, key: Option<Uuid>) -> [u8; 16] {
        let text = [inode.as_bytes(), key.unwrap_or_default().as_bytes()].concat();
        Uuid::new_v5(&self.namespace.0, &text).into_bytes()
    }
}

/// A record of this process, with a copy in each folder that takes one. It is removed on drop.
pub(super) struct Record {
    pub name: Name,
    /// A forked child must not keep their locks, or this process's death would go unnoticed.
    copies: Vec<Uninherited<OwnFile>>,
    /// How many users keep it from being retired.
    users: AtomicU64,
}

struct OwnFile {
    path: PathBuf,
    mapping: MmapRaw,
    file: File,
}

impl Record {
    /// Fails only if no folder takes it.
    pub fn create(
        folders: &[PathBuf],
        name: Name,
        credentials: &Credentials,
        body: &[u8],
    ) -> io::Result<Self> {
        let (mut copies, mut failure) = (Vec::new(), None);
        for folder in folders {
            let path = folder.join(name.to_string());
            match Uninherited::open(|| OwnFile::create(path, credentials, body)) {
                Ok(copy) => copies.push(copy),
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        if copies.is_empty() {
            return Err(failure.unwrap_or(io::ErrorKind::NotFound.into()));
        }
        Ok(Self { name, copies, users: 0.into() })
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.copies.iter().map(|copy| copy.path.clone())
    }

    /// The word at `offset` of the body, in each copy.
    pub fn word(&self, offset: usize) -> impl Iterator<Item = &AtomicU64> {
        let index = (size_of::<Header>() + offset) / size_of::<u64>();
        self.copies.iter().map(move |copy| &words(&copy.mapping)[index])
    }

    pub fn store(&self, offset: usize, value: u64) {
        self.word(offset).for_each(|word| word.store(value, SeqCst));
    }

    /// Keeps it in place until [`Record::release`]. False if it has been retired.
    pub fn hold(&self) -> bool {
        let add = |users| (users != RETIRED).then_some(users + 1);
        self.users.fetch_update(SeqCst, SeqCst, add).is_ok()
    }

    pub fn release(&self) {
        self.users.fetch_sub(1, SeqCst);
    }

    /// Removes it now, unless it is held. The process may end before the last owner has dropped it.
    pub fn retire(&self) {
        if self.users.compare_exchange(0, RETIRED, SeqCst, SeqCst).is_ok() {
            self.copies.iter().for_each(|copy| _ = fs::remove_file(&copy.path));
        }
    }

    /// Leaves it behind, as if this process had died.
    pub fn abandon(mut self) {
        for copy in mem::take(&mut self.copies) {
            // A child that is being started may share the descriptor. So neither the end of the
            // lock nor the event that tells the others is left to its close.
            _ = fcntl(&copy.file, FcntlArg::F_OFD_SETLK(&whole_file(libc::F_UNLCK)));
            _ = File::options().write(true).open(&copy.path);
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.retire();
    }
}

impl AsRawFd for OwnFile {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}

impl OwnFile {
    /// It gets its name, and other users get to read it, only once it is whole and locked.
    fn create(path: PathBuf, credentials: &Credentials, body: &[u8]) -> io::Result<Self> {
        let draft = path.with_file_name(format!("farblock-{}.draft", Uuid::new_v4().simple()));
        let mut file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&draft)?;
        let mut fill = || {
            let inode = file.metadata()?.ino();
            let header = Header {
                magic: MAGIC,
                proof: credentials.proof(inode, None),
                proof_with_key: credentials.proof(inode, credentials.keys.first().copied()),
            };
            file.write_all(&[header.as_bytes(), body].concat())?;
            fcntl(&file, FcntlArg::F_OFD_SETLK(&whole_file(libc::F_WRLCK)))?;
            file.set_permissions(Permissions::from_mode(0o644))?;
            let mapping = MmapRaw::map_raw(&file)?;
            mapping.advise(Advice::DontFork)?;
            fs::rename(&draft, &path).map(|()| mapping)
        };
        let mapping = fill().inspect_err(|_| _ = fs::remove_file(&draft))?;
        Ok(Self { path, mapping, file })
    }
}

/// Another process's record.
pub(super) struct PeerRecord {
    file: File,
    header: Header,
    owner: u32,
    inode: u64,
}

impl PeerRecord {
    /// `None` for whatever else somebody has put there.
    pub fn open(path: &Path) -> Option<Self> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
        let metadata = file.metadata().ok().filter(|it| it.is_file())?;
        let mut header = Header::new_zeroed();
        file.read_exact_at(header.as_mut_bytes(), 0).ok()?;
        let (owner, inode) = (metadata.uid(), metadata.ino());
        (header.magic == MAGIC).then_some(Self { file, header, owner, inode })
    }

    /// Whether its owner is this user or root, or has shown that it has these credentials.
    pub fn is_trusted_by(&self, credentials: &Credentials) -> bool {
        [0, rustix::process::geteuid().as_raw()].contains(&self.owner) || self.proves(credentials)
    }

    pub fn proves(&self, credentials: &Credentials) -> bool {
        let Header { proof, proof_with_key, .. } = self.header;
        match &credentials.keys[..] {
            [] => proof == credentials.proof(self.inode, None),
            keys => {
                keys.iter().any(|&key| proof_with_key == credentials.proof(self.inode, Some(key)))
            }
        }
    }

    pub fn is_abandoned(&self) -> bool {
        let mut lock = whole_file(libc::F_RDLCK);
        fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok()
            && i32::from(lock.l_type) == libc::F_UNLCK
    }

    /// Fills `into` from `offset` of the body.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(into, (size_of::<Header>() + offset) as u64)
    }
}

fn whole_file(kind: libc::c_int) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}

//! Maps names and inode numbers to namespaces.
//!
//! An inode number is a subsystem's index and an NSID. The listing is read from the subsystems each
//! time, so namespaces come and go without any notice to the mount. No index is used twice, so an
//! inode never comes to stand for other data.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use farblock_core::NamespaceInfo;
use farblock_core::frontend::lock;

use crate::file::File;
use crate::subsystem::{MountedSubsystem, SubsystemStatus};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Inode(pub u64);

fn inode(index: u32, nsid: u32) -> Inode {
    Inode(u64::from(index) << 32 | u64::from(nsid))
}

fn index_of(Inode(inode): Inode) -> u32 {
    (inode >> 32) as u32
}

fn inodes_of(mounted: &MountedSubsystem) -> RangeInclusive<Inode> {
    inode(mounted.index, 0)..=inode(mounted.index, u32::MAX)
}

#[derive(Default)]
pub struct InodeTable {
    /// By index.
    subsystems: Mutex<BTreeMap<u32, Arc<MountedSubsystem>>>,
    /// Lock this before `subsystems`.
    files: Mutex<BTreeMap<Inode, Arc<File>>>,
    /// Each subsystem's prefix and index. Lock this after `subsystems`.
    prefixes: Mutex<BTreeSet<(String, u32)>>,
    /// The subsystems that discovery lists, but that could not be attached.
    pub unattached: Mutex<Vec<SubsystemStatus>>,
}

impl InodeTable {
    pub fn attach(&self, mounted: MountedSubsystem) -> Arc<MountedSubsystem> {
        let mounted = Arc::new(mounted);
        let mut subsystems = lock(&self.subsystems);
        subsystems.insert(mounted.index, mounted.clone());
        lock(&self.prefixes).insert((mounted.prefix.clone(), mounted.index));
        mounted
    }

    /// Disconnects a subsystem unless it is in use, and returns whether it did. If only unflushed
    /// writes are in the way, this starts to flush them.
    pub fn try_detach(&self, mounted: &Arc<MountedSubsystem>) -> bool {
        let mut files = lock(&self.files);
        let mut subsystems = lock(&self.subsystems);
        let own = || files.range(inodes_of(mounted)).map(|it| it.1);
        if mounted.open_count.load(SeqCst) > 0 || own().any(|file| file.is_busy()) {
            return false;
        }
        let dirty = Vec::from_iter(own().filter(|file| file.is_dirty()).cloned());
        if !dirty.is_empty() {
            drop((subsystems, files));
            let can_flush = |file: &Arc<File>| file.namespace.info().is_ok() && file.is_reachable();
            dirty.into_iter().filter(can_flush).for_each(File::start_flush);
            return false;
        }
        subsystems.remove(&mounted.index);
        lock(&self.prefixes).remove(&(mounted.prefix.clone(), mounted.index));
        files.extract_if(inodes_of(mounted), |_, _| true).for_each(drop);
        drop((subsystems, files));
        mounted.workers.start_closing();
        true
    }

    /// Whether any file of the subsystem is open, or has writes that are not yet durable.
    pub fn is_in_use(&self, mounted: &MountedSubsystem) -> bool {
        let files = lock(&self.files);
        let mut own = files.range(inodes_of(mounted)).map(|it| it.1);
        mounted.open_count.load(SeqCst) > 0 || own.any(|file| file.is_busy() || file.is_dirty())
    }

    /// Keeps the inode's subsystem attached until [`Self::release`]. False if it is detached.
    pub fn open(&self, inode: Inode) -> bool {
        let subsystems = lock(&self.subsystems);
        subsystems.get(&index_of(inode)).map(|it| it.open_count.fetch_add(1, SeqCst)).is_some()
    }

    pub fn release(&self, inode: Inode) {
        lock(&self.subsystems).get(&index_of(inode)).map(|it| it.open_count.fetch_sub(1, SeqCst));
    }

    pub fn subsystems(&self) -> Vec<Arc<MountedSubsystem>> {
        lock(&self.subsystems).values().cloned().collect()
    }

    pub fn files(&self) -> Vec<Arc<File>> {
        lock(&self.files).values().cloned().collect()
    }

    /// The folder's entries in the order of their inode numbers, from the subsystem of this number.
    pub fn list(&self, from: u64) -> impl Iterator<Item = (Inode, String)> {
        let first_from = |index| Some(lock(&self.subsystems).range(index..).next()?.1.clone());
        let first = first_from(index_of(Inode(from)));
        let subsystems = iter::successors(first, move |it| first_from(it.index.checked_add(1)?));
        subsystems.filter(|mounted| mounted.is_visible()).flat_map(|mounted| {
            let nsids = mounted.nsids().into_iter();
            nsids.map(move |nsid| (inode(mounted.index, nsid), mounted.file_name(nsid)))
        })
    }

    /// The inode that `name` has, if its namespace exists.
    pub fn lookup(&self, name: &str) -> Option<Inode> {
        let (prefix, nsid) = name.rsplit_once("-n")?;
        let (nsid, subsystems) = (nsid.parse().ok()?, lock(&self.subsystems));
        let prefixes = lock(&self.prefixes);
        let named = prefixes.range((prefix.to_owned(), 0)..=(prefix.to_owned(), u32::MAX));
        let mounted = named.map(|(_, index)| &subsystems[index]).find(|it| it.is_visible())?;
        (mounted.file_name(nsid) == name).then(|| inode(mounted.index, nsid))
    }

    pub fn info(&self, inode: Inode) -> Option<NamespaceInfo> {
        self.resolve(inode)?.subsystem().namespace(inode.0 as u32).ok()
    }

    pub fn file(&self, inode: Inode) -> Option<Arc<File>> {
        let mut files = lock(&self.files);
        if let Some(file) = files.get(&inode) {
            return Some(file.clone());
        }
        let (mounted, nsid) = (self.resolve(inode)?, inode.0 as u32);
        let file = File::new(mounted.file_name(nsid), mounted.workers.namespace(nsid).ok()?, inode);
        Some(files.entry(inode).or_insert(Arc::new(file)).clone())
    }

    /// The inode's subsystem, if the mount includes its namespace.
    fn resolve(&self, inode: Inode) -> Option<Arc<MountedSubsystem>> {
        let mounted = lock(&self.subsystems).get(&index_of(inode))?.clone();
        mounted.includes(inode.0 as u32).then_some(mounted)
    }
}

//! An application's own memory, registered for the queue pairs of one subsystem.
//!
//! That subsystem's reactors share one protection domain on each device, so memory is registered and
//! pinned once for all of them, and no other subsystem's target can use its keys. A domain outlasts
//! its connections, since a large region takes seconds to register.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::{io, mem};

use slab::Slab;

use super::adapter::Adapter;
use super::cm::reap;
use super::objects::{MemoryRegion, ProtectionDomain};
use crate::fork::ProcessBound;
use crate::{Mapping, Size, UserSlice};

/// How many regions one subsystem can have.
pub const MAX_REGIONS: usize = 4096;

/// Registered memory, as a thread that does I/O sees it.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub memory: UserSlice,
    pub index: u16,
}

/// The regions of one subsystem.
#[derive(Default)]
pub struct Regions {
    /// It is held while a device registers, so no polling thread takes it.
    state: Mutex<State>,
    /// In the order of their addresses.
    listed: Mutex<Arc<[Region]>>,
    /// Rises when `listed` has changed.
    version: AtomicU64,
}

#[derive(Default)]
struct State {
    entries: Slab<Entry>,
    domains: Vec<Domain>,
}

struct Entry {
    memory: UserSlice,
    dma_buf: Option<DmaBuf>,
}

struct DmaBuf {
    file: OwnedFd,
    offset: u64,
    addresses: Arc<Mapping>,
}

/// The regions on one device.
struct Domain {
    domain: Arc<ProtectionDomain>,
    keys: Arc<[AtomicU64]>,
    registered: BTreeMap<usize, MemoryRegion>,
}

impl Domain {
    fn register(&mut self, index: usize, Entry { memory, dma_buf }: &Entry) -> io::Result<()> {
        let source = dma_buf.as_ref().map(|it| (it.file.as_fd(), it.offset));
        let region = MemoryRegion::of_user(&self.domain, *memory, source).map_err(|error| {
            let advice = match (error.raw_os_error(), dma_buf) {
                (None, _) => "",
                (Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT), Some(_)) => {
                    ". Its driver takes no dma-buf, so go through ordinary memory"
                }
                (_, Some(_)) => ". Check that the descriptor is a dma-buf of that size",
                (_, None) => ". It must be mapped, and not be a shared mapping of a file on disk",
            };
            let (size, device) = (Size(memory.len() as u64), &self.domain.adapter.name);
            let text = format!("cannot register {size} with {device}: {error}{advice}");
            io::Error::new(error.kind(), text)
        })?;
        self.keys[index].store(region.keys(), Relaxed);
        self.registered.insert(index, region);
        Ok(())
    }
}

fn invalid(text: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, text.into())
}

impl Regions {
    /// Registers `memory` with each device in use, and later with any other. It must stay on loan
    /// until the result has been dropped. This blocks.
    pub fn register(self: &Arc<Self>, memory: UserSlice) -> io::Result<Registration> {
        if memory.is_dma_buf() {
            return Err(invalid("this is a dma-buf. Register it by its descriptor"));
        }
        self.add(Entry { memory, dma_buf: None })
    }

    /// The same for `bytes` of a dma-buf from `offset`. It gets addresses that no memory has.
    pub fn register_dma_buf(
        self: &Arc<Self>,
        file: BorrowedFd<'_>,
        offset: u64,
        bytes: usize,
    ) -> io::Result<Registration> {
        // A device wants the address and the offset at the same place in their pages.
        let lead = offset as usize % rustix::param::page_size();
        let addresses = Mapping::inaccessible(lead.saturating_add(bytes).saturating_add(1))?;
        let start = addresses.pointer(lead..lead + bytes);
        let memory = UserSlice::dma_buf(NonNull::slice_from_raw_parts(start, bytes));
        let dma_buf =
            DmaBuf { file: file.try_clone_to_owned()?, offset, addresses: addresses.into() };
        self.add(Entry { memory, dma_buf: Some(dma_buf) })
    }

    fn add(self: &Arc<Self>, entry: Entry) -> io::Result<Registration> {
        let State { entries, domains } = &mut *self.state.lock().unwrap();
        let (index, memory, new) = (entries.vacant_key(), entry.memory, entry.memory.addresses());
        let mut others = entries.iter().map(|(_, other)| other.memory.addresses());
        if memory.is_empty() {
            return Err(invalid("there is nothing to register. Give at least one byte"));
        } else if others.any(|other| other.start < new.end && new.start < other.end) {
            return Err(invalid(
                "some of this memory is registered already. Register it only once",
            ));
        } else if index == MAX_REGIONS {
            let text = format!("a connection has at most {MAX_REGIONS} regions. Use larger ones");
            return Err(invalid(text));
        }
        let registered = domains.iter_mut().try_for_each(|domain| domain.register(index, &entry));
        registered.inspect_err(|_| deregister(domains, index))?;
        let addresses = entry.dma_buf.as_ref().map(|it| it.addresses.clone());
        entries.insert(entry);
        self.publish(entries);
        let regions = self.clone();
        Ok(Registration(ProcessBound::new(Registered { regions, index, memory, addresses })))
    }

    fn publish(&self, entries: &Slab<Entry>) {
        let region =
            |(index, it): (usize, &Entry)| Region { memory: it.memory, index: index as u16 };
        let mut listed = Vec::from_iter(entries.iter().map(region));
        listed.sort_by_key(|region| region.memory.addresses().start);
        *self.listed.lock().unwrap() = listed.into();
        self.version.fetch_add(1, Release);
    }

    /// The protection domain on a device, and the keys of the regions there, by their index.
    pub(super) fn domain(
        self: &Arc<Self>,
        adapter: &Arc<Adapter>,
    ) -> io::Result<(Arc<ProtectionDomain>, Arc<[AtomicU64]>)> {
        let State { entries, domains } = &mut *self.state.lock().unwrap();
        let known = domains.iter().position(|it| Arc::ptr_eq(&it.domain.adapter, adapter));
        if known.is_none() {
            let keys = (0..MAX_REGIONS).map(|_| 0.into()).collect();
            let (domain, registered) = (ProtectionDomain::new(adapter)?, BTreeMap::new());
            let mut domain = Domain { domain, keys, registered };
            entries.iter().try_for_each(|(index, entry)| domain.register(index, entry))?;
            adapter.add_region_table(self)?;
            domains.push(domain);
        }
        let Domain { domain, keys, .. } = &domains[known.unwrap_or(domains.len() - 1)];
        Ok((domain.clone(), keys.clone()))
    }

    /// Lets go of a device that has been removed.
    pub(super) fn forget(&self, adapter: &Arc<Adapter>) {
        self.state.lock().unwrap().domains.retain(|it| !Arc::ptr_eq(&it.domain.adapter, adapter));
    }
}

fn deregister(domains: &mut [Domain], index: usize) {
    domains.iter_mut().for_each(|domain| _ = domain.registered.remove(&index));
}

impl Drop for Regions {
    /// Its last owner may be a polling thread.
    fn drop(&mut self) {
        let state = self.state.get_mut().map(mem::take).unwrap_or_default();
        if !state.domains.is_empty() {
            reap(|| drop(state));
        }
    }
}

/// Keeps memory registered. Dropping it blocks until no device can reach that memory.
pub struct Registration(ProcessBound<Registered>);

struct Registered {
    regions: Arc<Regions>,
    index: usize,
    memory: UserSlice,
    addresses: Option<Arc<Mapping>>,
}

impl Registration {
    pub fn memory(&self) -> UserSlice {
        self.0.memory
    }

    /// What keeps a dma-buf's addresses from being given to other memory. Whoever can use its slice
    /// after this has been dropped must keep that.
    pub fn addresses(&self) -> Option<Arc<Mapping>> {
        self.0.addresses.clone()
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let mut state = self.regions.state.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let _entry = state.entries.remove(self.index);
        self.regions.publish(&state.entries);
        deregister(&mut state.domains, self.index);
    }
}

/// One thread's copy of the list of regions, so that a search writes no shared memory.
pub struct RegionCache {
    regions: Arc<Regions>,
    listed: Arc<[Region]>,
    version: u64,
}

impl RegionCache {
    pub fn new(regions: Arc<Regions>) -> Self {
        Self { regions, listed: Arc::default(), version: 0 }
    }

    /// The region in which this address lies.
    #[inline]
    pub fn find(&mut self, address: usize) -> Option<Region> {
        let version = self.regions.version.load(Acquire);
        if version != self.version {
            (self.version, self.listed) = (version, self.regions.listed.lock().unwrap().clone());
        }
        let next = self.listed.partition_point(|it| it.memory.addresses().end <= address);
        self.listed.get(next).copied().filter(|it| it.memory.addresses().start <= address)
    }
}

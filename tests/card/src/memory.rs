//! Protection domains and registered memory, and copying to and from segments of it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, RwLock, RwLockReadGuard};

use rustix::io::{self, Errno};
use rustix::mm::{Advice, madvise};

use crate::dma_buf;
use crate::object::Object;
use crate::report::breach;
use crate::sys::{self, ibv_access_flags, ibv_sge};

pub type Domain = Object<sys::ibv_pd, ()>;

/// A key is a region's number and one of these bytes, so that neither kind passes for the other.
const LOCAL_TAG: u32 = 0x3c;
const REMOTE_TAG: u32 = 0xc3;

struct Region {
    domain: Arc<Domain>,
    addresses: Range<u64>,
    access: ibv_access_flags,
}

struct Regions {
    by_number: BTreeMap<u32, Region>,
    last_number: u32,
}

static REGIONS: RwLock<Regions> =
    RwLock::new(Regions { by_number: BTreeMap::new(), last_number: 0 });

/// Gives the new region's local and remote key.
pub fn register(
    domain: Arc<Domain>,
    start: usize,
    length: usize,
    access: ibv_access_flags,
) -> io::Result<(u32, u32)> {
    let is_writable = access & sys::IBV_ACCESS_LOCAL_WRITE != 0;
    if length == 0 || access & sys::IBV_ACCESS_REMOTE_WRITE != 0 && !is_writable {
        return Err(Errno::INVAL);
    }
    // Pinning makes the pages resident, and fails if they are not mapped.
    let advice = if is_writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    let lead = start % rustix::param::page_size();
    // SAFETY: this advice changes no contents.
    if let Err(Errno::NOMEM) = unsafe { madvise((start - lead) as _, lead + length, advice) } {
        return Err(Errno::FAULT);
    }
    Ok(add_region(domain, start, length, access))
}

/// The same for addresses that need not be mapped.
pub fn add_region(
    domain: Arc<Domain>,
    start: usize,
    length: usize,
    access: ibv_access_flags,
) -> (u32, u32) {
    let mut regions = REGIONS.write().unwrap();
    let mut numbers = (regions.last_number + 1..).map(|number| number % (1 << 24));
    let number = numbers.find(|number| !regions.by_number.contains_key(number)).unwrap();
    let addresses = start as u64..(start + length) as u64;
    regions.by_number.insert(number, Region { domain, addresses, access });
    regions.last_number = number;
    (number << 8 | LOCAL_TAG, number << 8 | REMOTE_TAG)
}

/// Once this returns, the card is not using the region.
pub fn deregister(key: u32) {
    REGIONS.write().unwrap().by_number.remove(&(key >> 8));
    dma_buf::remove(key);
}

/// Takes a region's remote rights away, for a peer's SEND_WITH_INV.
pub fn invalidate(domain: &Domain, key: u32) -> Result<(), &'static str> {
    let mut regions = REGIONS.write().unwrap();
    regions.find(domain, key, REMOTE_TAG)?;
    regions.by_number.get_mut(&(key >> 8)).unwrap().access &= sys::IBV_ACCESS_LOCAL_WRITE;
    Ok(())
}

/// How many regions have none of the rights or flags in `access`.
pub fn count_without(access: ibv_access_flags) -> usize {
    REGIONS.read().unwrap().by_number.values().filter(|it| it.access & access == 0).count()
}

/// The remote key of each region of `length` bytes.
pub fn remote_keys(length: u64) -> Vec<u32> {
    let regions = REGIONS.read().unwrap();
    let all = regions.by_number.iter();
    let matching =
        all.filter(|(_, region)| region.addresses.end - region.addresses.start == length);
    matching.map(|(number, _)| number << 8 | REMOTE_TAG).collect()
}

impl Regions {
    fn find(&self, domain: &Domain, key: u32, tag: u32) -> Result<&Region, &'static str> {
        let region = self.by_number.get(&(key >> 8)).filter(|_| key & 0xff == tag);
        let region = region.ok_or("no region has that key")?;
        if !ptr::eq(&*region.domain, domain) {
            return Err("the key belongs to another protection domain");
        }
        Ok(region)
    }

    fn check(
        &self,
        domain: &Domain,
        segment: ibv_sge,
        tag: u32,
        access: ibv_access_flags,
    ) -> Result<(), &'static str> {
        if segment.length == 0 {
            return Ok(());
        }
        let region = self.find(domain, segment.lkey, tag)?;
        let end = segment.addr.saturating_add(segment.length.into());
        if segment.addr < region.addresses.start || end > region.addresses.end {
            return Err("the bytes are outside the key's region");
        }
        if region.access & access != access {
            return Err("the key's region lacks the right");
        }
        Ok(())
    }
}

/// Keeps memory that has passed its check from being deregistered.
pub struct Pinned {
    _regions: Option<RwLockReadGuard<'static, Regions>>,
}

/// Judges the keys of one queue.
#[derive(Clone)]
pub struct Protection {
    pub domain: Arc<Domain>,
    /// Without checks every key is good.
    pub checks: bool,
}

impl Protection {
    /// Checks the program's own `segments`, which are those of `what`.
    #[inline]
    pub fn local(&self, what: &str, segments: &[ibv_sge], access: ibv_access_flags) -> Pinned {
        Pinned { _regions: self.checks.then(|| self.check_local(what, segments, access)) }
    }

    #[inline(never)]
    fn check_local(
        &self,
        what: &str,
        segments: &[ibv_sge],
        access: ibv_access_flags,
    ) -> RwLockReadGuard<'static, Regions> {
        let regions = REGIONS.read().unwrap();
        for &segment @ ibv_sge { addr, length, lkey } in segments {
            if let Err(reason) = regions.check(&self.domain, segment, LOCAL_TAG, access) {
                breach!("{what} names {length} bytes at {addr:#x} with key {lkey:#x}: {reason}");
            } else if dma_buf::contains(addr as _) {
                // A card would take this, but a provider that sends inline would crash.
                breach!("{what} names a dma-buf, which only a peer may do here");
            }
        }
        regions
    }

    /// Checks memory that a peer has named. The segment's key is a remote one.
    pub fn remote(
        &self,
        segment: ibv_sge,
        access: ibv_access_flags,
    ) -> Result<Pinned, &'static str> {
        let regions = self.checks.then(|| REGIONS.read().unwrap());
        if let Some(regions) = &regions {
            regions.check(&self.domain, segment, REMOTE_TAG, access)?;
        }
        Ok(Pinned { _regions: regions })
    }
}

#[inline]
pub fn total_length(segments: &[ibv_sge]) -> usize {
    match segments {
        [only] => only.length as usize,
        _ => segments.iter().map(|segment| segment.length as usize).sum(),
    }
}

/// Calls `visit` with each run of memory that holds part of the `length` bytes from `offset` in
/// `segments`, and with the run's place among those bytes.
#[inline]
fn for_each_run(
    segments: &[ibv_sge],
    mut offset: usize,
    length: usize,
    mut visit: impl FnMut(*mut u8, Range<usize>),
) {
    if let [first, ..] = segments
        && (1..=first.length as usize).contains(&(offset + length))
    {
        return visit((first.addr as usize + offset) as *mut u8, 0..length);
    }
    let mut done = 0;
    for segment in segments {
        let skipped = offset.min(segment.length as usize);
        let bytes = (segment.length as usize - skipped).min(length - done);
        if bytes > 0 {
            visit((segment.addr as usize + skipped) as *mut u8, done..done + bytes);
        }
        offset -= skipped;
        done += bytes;
    }
}

/// Fills `to` from `offset` in `segments`.
///
/// # Safety
/// The segments must be readable.
#[inline]
pub unsafe fn gather(segments: &[ibv_sge], offset: usize, to: &mut [u8]) {
    for_each_run(segments, offset, to.len(), |run, place| {
        let to = &mut to[place];
        if !dma_buf::read(run, to) {
            // SAFETY: the caller vouches for the run.
            unsafe { run.copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) }
        }
    });
}

/// Copies `from` to `offset` in `segments`.
///
/// # Safety
/// The segments must be writable.
#[inline]
pub unsafe fn scatter(segments: &[ibv_sge], offset: usize, from: &[u8]) {
    for_each_run(segments, offset, from.len(), |run, place| {
        let from = &from[place];
        if !dma_buf::write(run, from) {
            // SAFETY: the caller vouches for the run.
            unsafe { run.copy_from_nonoverlapping(from.as_ptr(), from.len()) }
        }
    });
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn segments_behave_as_their_concatenation(
        lengths in proptest::collection::vec(0..40_usize, 1..6),
        offset: usize,
        length: usize,
    ) {
        let mut parts = Vec::from_iter(lengths.iter().map(|&length| vec![0_u8; length]));
        let segments = Vec::from_iter(parts.iter_mut().map(|part| {
            ibv_sge { addr: part.as_mut_ptr() as u64, length: part.len() as u32, lkey: 0 }
        }));
        let mut model = parts.concat();
        let offset = offset % (model.len() + 1);
        let data = Vec::from_iter((1..=255).take(length % (model.len() - offset + 1)));
        let mut gathered = vec![0; data.len()];
        // SAFETY: the segments are those of `parts`.
        unsafe {
            scatter(&segments, offset, &data);
            gather(&segments, offset, &mut gathered);
        }
        model[offset..][..data.len()].copy_from_slice(&data);
        assert_eq!((parts.concat(), gathered), (model, data));
    }
}

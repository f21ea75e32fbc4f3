//! Connecting, and registering memory.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex};

use farblock_core::bindings::{self, Code, ProcessBound, Registration, Workers, contain};
use farblock_core::frontend::lock;
use farblock_core::polled::Subsystem;
use farblock_core::{Error, Location, Namespace, Options};

use crate::FARBLOCK_READ_ONLY;
use crate::arguments::{has_flag, lend, required, text, vector};
use crate::error::{Failure, Result, call};

/// A connection to one namespace. Any number of threads may use it at once.
pub struct Disk {
    /// Each of its queues has this too.
    pub(crate) shared: Arc<Shared>,
    own: ProcessBound<Own>,
}

pub(crate) struct Shared {
    pub subsystem: Subsystem,
    pub nsid: u32,
    /// Spares other programs a search for each buffer.
    pub has_dma_buf: AtomicBool,
}

struct Own {
    options: Options,
    /// Its threads start at the first blocking call.
    blocking: Mutex<Option<Namespace>>,
    /// By their first address.
    registrations: Mutex<BTreeMap<usize, Registration>>,
}

/// What a namespace is like.
#[repr(C)]
pub struct Info {
    /// Its size.
    pub size_bytes: u64,
    /// Requests on a queue are whole blocks of this size.
    pub block_size: u32,
    /// The smallest write that the medium takes without reading first.
    pub physical_block_size: u32,
    /// The most data in one command. Larger requests are split.
    pub max_transfer_bytes: u32,
    /// The most that one compare-and-write covers, or 0 if the target has none.
    pub max_compare_and_write_bytes: u32,
    /// Its ID within its subsystem.
    pub nsid: u32,
    /// 1 if writes are refused.
    pub read_only: u8,
    /// 1 if the target reports a volatile cache.
    pub write_cache: u8,
    /// 1 if the target takes discards.
    pub can_discard: u8,
    /// 1 if a queue can write zeroes.
    pub can_write_zeroes: u8,
    /// Its UUID, or zeroes.
    pub uuid: [u8; 16],
    /// Zeroes, in the place of later fields.
    pub reserved: [u64; 10],
}

impl Disk {
    /// Runs `work` on the connection.
    pub(crate) fn run<T>(&self, work: impl FnOnce() -> std::result::Result<T, Error>) -> Result<T> {
        let subsystem = &self.shared.subsystem;
        contain(subsystem, work).map_err(|error| Failure::on(subsystem, &error))
    }

    pub(crate) fn namespace(&self) -> std::result::Result<Namespace, Error> {
        let (mut known, Shared { subsystem, nsid, .. }) = (lock(&self.own.blocking), &*self.shared);
        let namespace = match &*known {
            Some(namespace) => return Ok(namespace.clone()),
            None => Workers::start(subsystem.clone(), &self.own.options)?.namespace(*nsid)?,
        };
        Ok(known.insert(namespace).clone())
    }

    /// Keeps a registration, and gives its first address.
    fn keep(&self, registration: Registration) -> *mut c_void {
        let start = registration.memory().pointer();
        lock(&self.own.registrations).insert(start.addr().get(), registration);
        start.as_ptr().cast()
    }
}

/// Connects to a namespace, such as "rdma://node1/nqn.2026-12.org.example:db/1".
///
/// `options` is NULL, or a list of "name=value" that ends in NULL. Each "path=LOCATION" adds a path
/// to the same namespace. On failure, `*disk` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_connect(
    location: *const c_char,
    options: *const *const c_char,
    disk: *mut *mut Disk,
) -> c_int {
    call(|| {
        let disk = required(ptr::NonNull::new(disk), "disk")?;
        // SAFETY: the caller passes room for a pointer.
        unsafe { disk.write(ptr::null_mut()) };
        // SAFETY: the caller passes a string, and a list of them.
        let (mut paths, pairs) = unsafe { (vec![text(location, "location")?], pairs(options)?) };
        paths.extend(pairs.iter().filter(|it| it.0 == "path").map(|it| it.1));
        let options = bindings::parse_options(pairs.into_iter().filter(|it| it.0 != "path"));
        let options = options.map_err(Failure::invalid)?;
        let paths = paths.into_iter().map(|path| path.parse().map_err(Failure::invalid));
        let paths = paths.collect::<Result<Vec<Location>>>()?;
        let located =
            bindings::require_unwinding().and_then(|()| Subsystem::locate(&paths, &options));
        let (subsystem, nsid) =
            located.map_err(|error| Failure::new(Code::of(&error, false), error))?;
        let shared = Arc::new(Shared { subsystem, nsid, has_dma_buf: false.into() });
        let (blocking, registrations) = Default::default();
        let own = ProcessBound::new(Own { options, blocking, registrations });
        // SAFETY: as above.
        unsafe { disk.write(Box::into_raw(Box::new(Disk { shared, own }))) };
        Ok(())
    })
}

/// # Safety
/// `list` must be null, or strings that a null follows.
unsafe fn pairs<'a>(list: *const *const c_char) -> Result<Vec<(&'a str, &'a str)>> {
    let mut pairs = Vec::new();
    // SAFETY: the null has not been passed.
    while let Some(&option) = unsafe { list.wrapping_add(pairs.len()).as_ref() }
        && !option.is_null()
    {
        // SAFETY: the caller vouches for it.
        let pair = unsafe { text(option, "an option") }?.split_once('=');
        let malformed = || format!("the option at index {} is not name=value", pairs.len());
        pairs.push(pair.ok_or_else(|| Failure::invalid(malformed()))?);
    }
    Ok(pairs)
}

/// Disconnects within a second, unregisters all memory, and frees the handle. NULL is ignored.
///
/// No other call on it may be under way. It fails, and does nothing, while it has an open queue. In
/// a forked child it only frees the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_close(disk: *mut Disk) -> c_int {
    call(|| {
        // SAFETY: the caller passes a handle, or null.
        let Some(Disk { shared, own }) = (unsafe { disk.as_ref() }) else { return Ok(()) };
        if Arc::strong_count(shared) > 1 && !own.is_inherited() {
            return Err(Failure::invalid("the disk has an open queue. Close that first"));
        }
        // SAFETY: the caller gives it up.
        let disk = unsafe { Box::from_raw(disk) };
        disk.shared.subsystem.close();
        Ok(())
    })
}

/// Describes the namespace as it is now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_get_info(disk: Option<&Disk>, info: *mut Info) -> c_int {
    call(|| {
        let (disk, into) = (required(disk, "disk")?, required(ptr::NonNull::new(info), "info")?);
        let it = disk.run(|| disk.shared.subsystem.namespace(disk.shared.nsid))?;
        let info = Info {
            size_bytes: it.size_bytes,
            block_size: it.block_size,
            physical_block_size: it.physical_block_size,
            max_transfer_bytes: it.max_transfer_bytes,
            max_compare_and_write_bytes: it.max_compare_and_write_bytes,
            nsid: it.id,
            read_only: it.read_only.into(),
            write_cache: it.write_cache.into(),
            can_discard: it.can_discard.into(),
            can_write_zeroes: it.can_write_zeroes.into(),
            uuid: it.uuid.unwrap_or_default().into_bytes(),
            reserved: [0; _],
        };
        // SAFETY: the caller passes room for one.
        unsafe { into.write(info) };
        Ok(())
    })
}

/// Lets RDMA move the data of this memory with no copy, in blocking calls and on every queue.
///
/// This opens the memory to the target, which can read and write all of it at any time. It is pinned,
/// and must stay mapped, until it is unregistered. Regions may not overlap. `flags` is 0 or
/// FARBLOCK_READ_ONLY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_register(
    disk: Option<&Disk>,
    start: *mut c_void,
    bytes: usize,
    flags: u32,
) -> c_int {
    call(|| {
        let (disk, is_read_only) = (required(disk, "disk")?, has_flag(flags, FARBLOCK_READ_ONLY)?);
        // SAFETY: the caller keeps it mapped.
        let memory = unsafe { lend(&vector(start, bytes), !is_read_only, None) }?;
        disk.run(|| bindings::register(&disk.shared.subsystem, memory).map(|it| _ = disk.keep(it)))
    })
}

/// Registers `bytes` of a dma-buf from `offset` on, and gives an address that stands for them.
///
/// Pass that address, or one within the region, to this disk's reads and writes of whole blocks. The
/// processor must never follow it. The descriptor may be closed. Every path must be RDMA.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_register_dma_buf(
    disk: Option<&Disk>,
    fd: c_int,
    offset: u64,
    bytes: usize,
    start: *mut *mut c_void,
) -> c_int {
    call(|| {
        let (disk, start) = (required(disk, "disk")?, required(ptr::NonNull::new(start), "start")?);
        if fd < 0 {
            return Err(Failure::invalid(format!("{fd} is not a descriptor")));
        }
        // SAFETY: the caller passes an open descriptor, which is only duplicated.
        let (file, shared) = (unsafe { BorrowedFd::borrow_raw(fd) }, &disk.shared);
        let registration =
            disk.run(|| bindings::register_dma_buf(&shared.subsystem, file, offset, bytes))?;
        shared.has_dma_buf.store(true, Release);
        // SAFETY: the caller passes room for a pointer.
        unsafe { start.write(disk.keep(registration)) };
        Ok(())
    })
}

/// Closes the region that begins at `start` to the target. No request on it may be under way.
///
/// It works after FARBLOCK_ERROR_PANICKED too.
#[unsafe(no_mangle)]
pub extern "C" fn farblock_unregister(disk: Option<&Disk>, start: *mut c_void) -> c_int {
    call(|| {
        let own = &required(disk, "disk")?.own;
        if own.is_inherited() {
            return Err(Failure::new(Code::Forked, Error::Forked));
        }
        let registration = lock(&own.registrations).remove(&start.addr());
        registration.map(drop).ok_or_else(|| Failure::invalid("no region begins there"))
    })
}

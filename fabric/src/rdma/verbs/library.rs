//! Opening rdma-core at run time, so that a binary starts on machines that lack it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;
use std::sync::{Mutex, OnceLock};

use rustix::fs::{MemfdFlags, memfd_create};

use super::sys;
use crate::fork::ProcessLocal;

static LIBRARY: ProcessLocal<OnceLock<sys::Library>> = ProcessLocal::new(OnceLock::new);

/// An address within the library as it was first loaded, by this process or by an ancestor.
static FIRST: OnceLock<usize> = OnceLock::new();

pub(super) fn open() -> io::Result<&'static sys::Library> {
    static OPENING: ProcessLocal<Mutex<()>> = ProcessLocal::new(Mutex::default);
    let _alone = OPENING.lock();
    if let Some(library) = LIBRARY.get() {
        return Ok(library);
    }
    let library = match FIRST.get() {
        Some(&address) => load_copy(address).map_err(|error| {
            io::Error::other(format!(
                "cannot load the RDMA library afresh after a fork: {error}. Start the child \
                 with an exec, or connect only after the fork"
            ))
        })?,
        None => load("librdmacm.so.1").map_err(|_| {
            io::Error::new(
                io::ErrorKind::Unsupported,
                "the RDMA library (librdmacm and libibverbs) cannot be loaded. Install rdma-core 34 \
                 or later (on Debian: librdmacm1 and ibverbs-providers), or use a tcp:// address",
            )
        })?,
    };
    _ = FIRST.set(library.rdma_create_id as usize);
    Ok(LIBRARY.get_or_init(|| library))
}

fn load(name: &str) -> io::Result<sys::Library> {
    // SAFETY: the bindings were generated for this soname, and its initialisers are harmless.
    unsafe { sys::Library::new(name) }.map_err(io::Error::other)
}

/// Loads a second instance of the library that has `address`.
///
/// librdmacm opens each device once and for all, and a device that the parent opened is of no use to
/// a forked child. Only a file of another name gives the child an instance that has opened none.
fn load_copy(address: usize) -> io::Result<sys::Library> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: the library is never unloaded, and the call fills `found` if it succeeds.
    let path = unsafe {
        if libc::dladdr(address as *const c_void, found.as_mut_ptr()) == 0 {
            return Err(io::ErrorKind::NotFound.into());
        }
        CStr::from_ptr(found.assume_init().dli_fname)
    };
    let mut copy = File::from(memfd_create("librdmacm", MemfdFlags::CLOEXEC)?);
    io::copy(&mut File::open(OsStr::from_bytes(path.to_bytes()))?, &mut copy)?;
    // It stays open, so that the copy of a grandchild gets another name.
    load(&format!("/proc/self/fd/{}", copy.into_raw_fd()))
}

/// The library, for code that holds one of its objects.
pub(super) fn library() -> &'static sys::Library {
    LIBRARY.get().expect("an RDMA object exists only once the library is open")
}

/// The outcome of a call that returns 0, or else an error number, or -1 with `errno` set. Some
/// providers negate the number.
pub(super) fn checked(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// The outcome of a call that returns a new object, or null with `errno` set.
pub(super) fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// Makes an event descriptor of the library's answer at once when it has nothing.
pub(super) fn never_block(fd: c_int) -> io::Result<()> {
    // SAFETY: this sets a flag, and touches no memory.
    checked(unsafe { libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK) })
}

/// The library's words for the status of a completion.
pub(super) fn status_name(status: sys::ibv_wc_status) -> Cow<'static, str> {
    // SAFETY: it gives a static string for any number.
    unsafe { CStr::from_ptr(library().ibv_wc_status_str(status)) }.to_string_lossy()
}

/// The library's words for an asynchronous event.
pub(super) fn event_name(event: sys::ibv_event_type) -> Cow<'static, str> {
    // SAFETY: it gives a static string for any number.
    unsafe { CStr::from_ptr(library().ibv_event_type_str(event)) }.to_string_lossy()
}

/// Each device that has a provider, by name, and whether it opens.
pub(super) fn devices() -> Result<BTreeMap<String, io::Result<()>>, libloading::Error> {
    type Object = *mut c_void;
    let mut found = BTreeMap::new();
    // SAFETY: librdmacm has loaded this library already, and keeps it. The signatures are those of
    // `verbs.h`. The list has `count` devices, which with their names live until it is freed.
    unsafe {
        let verbs = libloading::Library::new("libibverbs.so.1")?;
        let list =
            verbs.get::<unsafe extern "C" fn(*mut c_int) -> *mut Object>("ibv_get_device_list")?;
        let free = verbs.get::<unsafe extern "C" fn(*mut Object)>("ibv_free_device_list")?;
        let name =
            verbs.get::<unsafe extern "C" fn(Object) -> *const c_char>("ibv_get_device_name")?;
        let open = verbs.get::<unsafe extern "C" fn(Object) -> Object>("ibv_open_device")?;
        let close = verbs.get::<unsafe extern "C" fn(Object) -> c_int>("ibv_close_device")?;
        let mut count = 0;
        // It is null on a kernel that has no RDMA modules loaded.
        let Ok(devices) = created(list(&mut count)) else { return Ok(found) };
        for &device in std::slice::from_raw_parts(devices.as_ptr(), count as usize) {
            let opens = created(open(device)).map(|context| _ = close(context.as_ptr()));
            found.insert(CStr::from_ptr(name(device)).to_string_lossy().into_owned(), opens);
        }
        free(devices.as_ptr());
    }
    Ok(found)
}

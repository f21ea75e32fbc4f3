//! Asking rdma-core which devices it can use, without connecting to anything.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;

use super::cm::Channel;
use super::library::{self, created};

/// Each device that has a provider, by name, and whether it opens. An error means that the
/// libraries cannot be loaded.
///
/// As on any first use, the kernel may load the modules that the libraries need.
pub fn devices() -> io::Result<BTreeMap<String, io::Result<()>>> {
    library::open()?;
    drop(Channel::new());
    list().map_err(io::Error::other)
}

fn list() -> Result<BTreeMap<String, io::Result<()>>, libloading::Error> {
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

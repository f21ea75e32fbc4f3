//! Opening librbd at run time, so that a binary starts on machines that lack it.
//!
//! The signatures and the numbers are those of `rados/librados.h` and `rbd/librbd.h` in Ceph 16.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::sync::LazyLock;

/// A pointer to any of Ceph's opaque types.
pub(super) type Handle = *mut c_void;
type Text = *const c_char;
type Bytes = *const u8;

/// `rbd_config_option_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct ConfigOption {
    pub name: Text,
    pub value: Text,
    pub source: c_int,
}

/// `rbd_image_watcher_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Watcher {
    pub address: Text,
    pub id: i64,
    pub cookie: u64,
}

type OnCompletion = unsafe extern "C" fn(Handle, *mut c_void);
type OnExtent = unsafe extern "C" fn(u64, usize, c_int, *mut c_void) -> c_int;
type OnProgress = extern "C" fn(u64, u64, *mut c_void) -> c_int;

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $output:ty)?;)*) => {
        pub(super) struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $output)?,)*
        }

        fn load() -> Result<Library, libloading::Error> {
            // SAFETY: the signatures are those of this soname, its initialisers are harmless, and
            // it is never unloaded. It brings librados, whose symbols are found through it.
            unsafe {
                let file = std::mem::ManuallyDrop::new(libloading::Library::new("librbd.so.1")?);
                Ok(Library { $($name: *file.get(stringify!($name))?,)* })
            }
        }
    };
}

functions! {
    fn rados_create(*mut Handle, Text) -> c_int;
    fn rados_conf_read_file(Handle, Text) -> c_int;
    fn rados_conf_set(Handle, Text, Text) -> c_int;
    fn rados_connect(Handle) -> c_int;
    fn rados_shutdown(Handle);
    fn rados_cluster_fsid(Handle, *mut u8, usize) -> c_int;
    fn rados_getaddrs(Handle, *mut *mut c_char) -> c_int;
    fn rados_blocklist_add(Handle, Text, u32) -> c_int;
    fn rados_wait_for_latest_osdmap(Handle) -> c_int;
    fn rados_mon_command(Handle, *const Text, usize, Bytes, usize, *mut *mut u8, *mut usize, *mut *mut u8, *mut usize) -> c_int;
    fn rados_buffer_free(*mut u8);
    fn rados_ioctx_create(Handle, Text, *mut Handle) -> c_int;
    fn rados_ioctx_destroy(Handle);
    fn rados_ioctx_get_id(Handle) -> i64;
    fn rados_set_pool_full_try(Handle);
    fn rados_remove(Handle, Text) -> c_int;

    fn rados_create_write_op() -> Handle;
    fn rados_release_write_op(Handle);
    fn rados_write_op_create(Handle, c_int, Text);
    fn rados_write_op_omap_cmp2(Handle, Bytes, u8, Bytes, usize, usize, *mut c_int);
    fn rados_write_op_omap_set2(Handle, *const Bytes, *const Bytes, *const usize, *const usize, usize);
    fn rados_write_op_omap_rm_keys2(Handle, *const Bytes, *const usize, usize);
    fn rados_write_op_operate(Handle, Handle, Text, *mut c_void, c_int) -> c_int;
    fn rados_create_read_op() -> Handle;
    fn rados_release_read_op(Handle);
    fn rados_read_op_omap_get_vals2(Handle, Text, Text, u64, *mut Handle, *mut u8, *mut c_int);
    fn rados_read_op_omap_get_vals_by_keys2(Handle, *const Bytes, usize, *const usize, *mut Handle, *mut c_int);
    fn rados_read_op_operate(Handle, Handle, Text, c_int) -> c_int;
    fn rados_omap_get_next2(Handle, *mut Bytes, *mut Bytes, *mut usize, *mut usize) -> c_int;
    fn rados_omap_get_end(Handle);

    fn rbd_image_options_create(*mut Handle);
    fn rbd_image_options_set_uint64(Handle, c_int, u64) -> c_int;
    fn rbd_image_options_destroy(Handle);
    fn rbd_create4(Handle, Text, u64, Handle) -> c_int;
    fn rbd_clone3(Handle, Text, Text, Handle, Text, Handle) -> c_int;
    fn rbd_remove(Handle, Text) -> c_int;
    fn rbd_open(Handle, Text, *mut Handle, Text) -> c_int;
    fn rbd_open_read_only(Handle, Text, *mut Handle, Text) -> c_int;
    fn rbd_close(Handle) -> c_int;
    fn rbd_get_id(Handle, *mut u8, usize) -> c_int;
    fn rbd_get_size(Handle, *mut u64) -> c_int;
    fn rbd_get_features(Handle, *mut u64) -> c_int;
    fn rbd_resize2(Handle, u64, bool, OnProgress, *mut c_void) -> c_int;
    fn rbd_flatten(Handle) -> c_int;
    fn rbd_snap_create(Handle, Text) -> c_int;
    fn rbd_snap_get_id(Handle, Text, *mut u64) -> c_int;
    fn rbd_snap_remove(Handle, Text) -> c_int;
    fn rbd_lock_acquire(Handle, c_int) -> c_int;
    fn rbd_lock_break(Handle, c_int, Text) -> c_int;
    fn rbd_list_lockers(Handle, *mut c_int, *mut u8, *mut usize, *mut u8, *mut usize, *mut u8, *mut usize, *mut u8, *mut usize) -> isize;
    fn rbd_watchers_list(Handle, *mut Watcher, *mut usize) -> c_int;
    fn rbd_watchers_list_cleanup(*mut Watcher, usize);
    fn rbd_config_image_list(Handle, *mut ConfigOption, *mut c_int) -> c_int;
    fn rbd_config_image_list_cleanup(*mut ConfigOption, c_int);
    fn rbd_diff_iterate2(Handle, Text, u64, u64, u8, u8, OnExtent, *mut c_void) -> c_int;
    fn rbd_read(Handle, u64, usize, *mut u8) -> isize;
    fn rbd_write(Handle, u64, usize, Bytes) -> isize;
    fn rbd_write_zeroes(Handle, u64, usize, c_int, c_int) -> isize;

    fn rbd_aio_create_completion(*mut c_void, OnCompletion, *mut Handle) -> c_int;
    fn rbd_aio_get_return_value(Handle) -> isize;
    fn rbd_aio_release(Handle);
    fn rbd_aio_read(Handle, u64, usize, *mut u8, Handle) -> c_int;
    fn rbd_aio_write(Handle, u64, usize, Bytes, Handle) -> c_int;
    fn rbd_aio_discard(Handle, u64, u64, Handle) -> c_int;
    fn rbd_aio_write_zeroes(Handle, u64, usize, Handle, c_int, c_int) -> c_int;
}

pub(super) fn library() -> io::Result<&'static Library> {
    static LIBRARY: LazyLock<Result<Library, libloading::Error>> = LazyLock::new(load);
    LIBRARY.as_ref().map_err(|error| {
        let cause = std::error::Error::source(error).map_or(error.to_string(), |it| it.to_string());
        io::Error::other(format!("{cause}. Install librbd1, of Ceph 16 or later"))
    })
}

/// Ceph's functions give a negative errno, or else a count.
pub(super) fn check(result: impl TryInto<i64>) -> io::Result<usize> {
    let result = result.try_into().unwrap_or(i64::MAX);
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result as i32))
}

pub(super) fn c_text(text: impl AsRef<[u8]>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref())?)
}

/// The text at the start of a buffer that Ceph has filled.
pub(super) fn text_in(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into_owned()
}

/// # Safety
///
/// `length` bytes at `start` must be readable, unless there are none.
pub(super) unsafe fn copy_of(start: Bytes, length: usize) -> Vec<u8> {
    if length == 0 {
        return Vec::new();
    }
    // SAFETY: the caller promises it.
    unsafe { std::slice::from_raw_parts(start, length) }.to_vec()
}

//! RBD images and their snapshots. Every call here blocks.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::sync::Arc;
use std::{io, ptr};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::client::{Client, plain_address};
use super::library::{ConfigOption, Handle, Watcher, c_text, check, text_in};

const OPTION_FEATURES: c_int = 1;
const FEATURE_LAYERING: u64 = 1 << 0;
const FEATURE_EXCLUSIVE_LOCK: u64 = 1 << 2;
/// Layering, the exclusive lock, the object map, fast diff and deep flatten: Ceph's default.
const FEATURES: u64 = 0b11_1101;
const LOCK_EXCLUSIVE: c_int = 0;
/// librbd gives the length of what it has zeroed as a 32-bit number.
const MAX_ZERO_BYTES: u64 = 1 << 30;

/// An image, or one of its snapshots.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageName {
    pub image: String,
    pub snapshot: Option<String>,
}

impl ImageName {
    pub fn head(image: &str) -> Self {
        Self { image: image.to_owned(), snapshot: None }
    }
}

/// A client that has locked an image.
pub struct Locker {
    pub address: String,
    /// The lock is librbd's exclusive lock, and not one that a program has added.
    pub is_managed: bool,
}

#[derive(Debug)]
pub struct Image {
    pub(super) handle: Handle,
    pub(super) client: Arc<Client>,
}

// SAFETY: librbd locks its own state, and no method changes the handle.
unsafe impl Send for Image {}
// SAFETY: as above.
unsafe impl Sync for Image {}

impl Client {
    pub fn create_image(&self, name: &str, bytes: u64) -> io::Result<()> {
        let (name, create) = (c_text(name)?, self.library.rbd_create4);
        // SAFETY: the handles are open, and the text is only read.
        self.with_features(|options| unsafe { create(self.pool, name.as_ptr(), bytes, options) })
    }

    /// Creates an image that shares the blocks of a snapshot.
    pub fn clone_image(&self, from: &ImageName, name: &str) -> io::Result<()> {
        let snapshot = c_text(from.snapshot.as_deref().unwrap_or_default())?;
        let (from, name, clone) = (c_text(&from.image)?, c_text(name)?, self.library.rbd_clone3);
        // SAFETY: the handles are open, and the texts are only read.
        self.with_features(|options| unsafe {
            clone(self.pool, from.as_ptr(), snapshot.as_ptr(), self.pool, name.as_ptr(), options)
        })
    }

    fn with_features(&self, create: impl FnOnce(Handle) -> c_int) -> io::Result<()> {
        let mut options = ptr::null_mut();
        // SAFETY: the options are made here, and destroyed after their one use.
        unsafe {
            (self.library.rbd_image_options_create)(&mut options);
            (self.library.rbd_image_options_set_uint64)(options, OPTION_FEATURES, FEATURES);
            let result = create(options);
            (self.library.rbd_image_options_destroy)(options);
            check(result).map(drop)
        }
    }

    /// Fails while the image has snapshots, or any client has it open.
    pub fn remove_image(&self, name: &str) -> io::Result<()> {
        let name = c_text(name)?;
        // SAFETY: the handle is open, and the text is only read.
        check(unsafe { (self.library.rbd_remove)(self.pool, name.as_ptr()) }).map(drop)
    }

    /// An image that is not `writable` takes no lock, and learns of no later change to its size.
    pub fn open(self: &Arc<Self>, name: &ImageName, writable: bool) -> io::Result<Image> {
        let (image, snapshot) =
            (c_text(&name.image)?, name.snapshot.as_ref().map(c_text).transpose()?);
        let snapshot = snapshot.as_deref().map_or(ptr::null(), CStr::as_ptr);
        let open = if writable { self.library.rbd_open } else { self.library.rbd_open_read_only };
        let mut handle = ptr::null_mut();
        // SAFETY: the pool's handle is open, and the texts are only read.
        check(unsafe { open(self.pool, image.as_ptr(), &mut handle, snapshot) })?;
        Ok(Image { handle, client: self.clone() })
    }
}

impl Image {
    /// An ID that no later image of the same name has.
    pub fn id(&self) -> io::Result<String> {
        let mut id = [0; 256];
        // SAFETY: the handle is open, and the length is the buffer's.
        check(unsafe { (self.client.library.rbd_get_id)(self.handle, id.as_mut_ptr(), id.len()) })?;
        Ok(text_in(&id))
    }

    pub fn bytes(&self) -> io::Result<u64> {
        self.number(self.client.library.rbd_get_size)
    }

    pub fn has_exclusive_lock(&self) -> io::Result<bool> {
        Ok(self.number(self.client.library.rbd_get_features)? & FEATURE_EXCLUSIVE_LOCK != 0)
    }

    pub fn can_be_cloned(&self) -> io::Result<bool> {
        Ok(self.number(self.client.library.rbd_get_features)? & FEATURE_LAYERING != 0)
    }

    fn number(&self, get: unsafe extern "C" fn(Handle, *mut u64) -> c_int) -> io::Result<u64> {
        let mut number = 0;
        // SAFETY: the handle is open, and `get` writes one number.
        check(unsafe { get(self.handle, &mut number) }).map(|_| number)
    }

    /// The value that each of librbd's settings has for this image, which it or its pool may set.
    pub fn settings(&self) -> io::Result<Vec<(String, String)>> {
        let mut all = [ConfigOption { name: ptr::null(), value: ptr::null(), source: 0 }; 512];
        let (library, mut count) = (self.client.library, all.len() as c_int);
        // SAFETY: librbd fills `count` options with texts, which last until it cleans them up.
        unsafe {
            check((library.rbd_config_image_list)(self.handle, all.as_mut_ptr(), &mut count))?;
            let text = |it| CStr::from_ptr(it).to_string_lossy().into_owned();
            let settings = all[..count as usize].iter().map(|it| (text(it.name), text(it.value)));
            let settings = settings.collect();
            (library.rbd_config_image_list_cleanup)(all.as_mut_ptr(), count);
            Ok(settings)
        }
    }

    /// The address of a client that has the image open for writing.
    pub fn watcher(&self) -> io::Result<Option<String>> {
        let mut all = [Watcher { address: ptr::null(), id: 0, cookie: 0 }; 256];
        let (library, mut count) = (self.client.library, all.len());
        // SAFETY: librbd fills `count` watchers with texts, which last until it cleans them up.
        unsafe {
            check((library.rbd_watchers_list)(self.handle, all.as_mut_ptr(), &mut count))?;
            let first = all[..count].first().map(|it| CStr::from_ptr(it.address).to_string_lossy());
            let first = first.map(|it| plain_address(&it).to_owned());
            (library.rbd_watchers_list_cleanup)(all.as_mut_ptr(), count);
            Ok(first)
        }
    }

    /// The first client that has a lock of any kind on the image.
    pub fn locker(&self) -> io::Result<Option<Locker>> {
        let (mut is_exclusive, mut buffers, mut lengths) = (0, [[0; 4096]; 4], [4096; 4]);
        let [tag, clients, cookies, addresses] = buffers.each_mut().map(|it| it.as_mut_ptr());
        let [a, b, c, d] = lengths.each_mut();
        let list = self.client.library.rbd_list_lockers;
        // SAFETY: the handle is open, and each length is its buffer's.
        let count = check(unsafe {
            list(self.handle, &mut is_exclusive, tag, a, clients, b, cookies, c, addresses, d)
        })?;
        let [tag, _, cookie, address] = buffers.each_ref().map(|it| text_in(it));
        let is_managed = tag == "internal" && cookie.starts_with("auto ");
        Ok((count > 0).then(|| Locker { address: plain_address(&address).to_owned(), is_managed }))
    }

    /// Takes the exclusive lock, and keeps it until the image is closed, whoever asks for it.
    pub fn lock(&self) -> io::Result<()> {
        // SAFETY: the handle is open.
        check(unsafe { (self.client.library.rbd_lock_acquire)(self.handle, LOCK_EXCLUSIVE) })
            .map(drop)
    }

    /// Removes the exclusive lock of a client that Ceph has blocklisted.
    pub fn break_lock(&self, address: &str) -> io::Result<()> {
        let (address, break_lock) = (c_text(address)?, self.client.library.rbd_lock_break);
        // SAFETY: the handle is open, and the text is only read.
        check(unsafe { break_lock(self.handle, LOCK_EXCLUSIVE, address.as_ptr()) }).map(drop)
    }

    pub fn resize(&self, bytes: u64, may_shrink: bool) -> io::Result<()> {
        extern "C" fn go_on(_: u64, _: u64, _: *mut c_void) -> c_int {
            0
        }
        let resize = self.client.library.rbd_resize2;
        // SAFETY: the handle is open, and the callback uses no argument.
        check(unsafe { resize(self.handle, bytes, may_shrink, go_on, ptr::null_mut()) }).map(drop)
    }

    /// Gives a clone its own copy of every block.
    pub fn flatten(&self) -> io::Result<()> {
        // SAFETY: the handle is open.
        check(unsafe { (self.client.library.rbd_flatten)(self.handle) }).map(drop)
    }

    pub fn take_snapshot(&self, name: &str) -> io::Result<()> {
        let name = c_text(name)?;
        // SAFETY: the handle is open, and the text is only read.
        check(unsafe { (self.client.library.rbd_snap_create)(self.handle, name.as_ptr()) })
            .map(drop)
    }

    pub fn snapshot_id(&self, name: &str) -> io::Result<u64> {
        let (name, get, mut id) = (c_text(name)?, self.client.library.rbd_snap_get_id, 0);
        // SAFETY: the handle is open, and the text is only read.
        check(unsafe { get(self.handle, name.as_ptr(), &mut id) }).map(|_| id)
    }

    pub fn remove_snapshot(&self, name: &str) -> io::Result<()> {
        let name = c_text(name)?;
        // SAFETY: the handle is open, and the text is only read.
        check(unsafe { (self.client.library.rbd_snap_remove)(self.handle, name.as_ptr()) })
            .map(drop)
    }

    /// Where the image may differ from an earlier snapshot of its own, or without one from zeroes.
    /// The ranges are in no order, and may overlap.
    pub fn changes(&self, since: Option<&str>) -> io::Result<Vec<Range<u64>>> {
        unsafe extern "C" fn add(start: u64, length: usize, _: c_int, all: *mut c_void) -> c_int {
            // SAFETY: this is the list below, and librbd reports on the calling thread.
            unsafe { &mut *all.cast::<Vec<Range<u64>>>() }.push(start..start + length as u64);
            0
        }
        let (since, bytes, mut all) = (since.map(c_text).transpose()?, self.bytes()?, Vec::new());
        let since = since.as_deref().map_or(ptr::null(), CStr::as_ptr);
        let (iterate, with_parent, whole_objects) = (self.client.library.rbd_diff_iterate2, 1, 0);
        // SAFETY: the handle is open, and the list outlives the call.
        check(unsafe {
            iterate(
                self.handle,
                since,
                0,
                bytes,
                with_parent,
                whole_objects,
                add,
                (&raw mut all).cast(),
            )
        })?;
        Ok(all)
    }

    pub fn read(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        let read = self.client.library.rbd_read;
        // SAFETY: the handle is open, and the length is the buffer's.
        whole(unsafe { read(self.handle, offset, into.len(), into.as_mut_ptr()) }, into.len())
    }

    pub fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let write = self.client.library.rbd_write;
        // SAFETY: the handle is open, and the length is the buffer's.
        whole(unsafe { write(self.handle, offset, bytes.len(), bytes.as_ptr()) }, bytes.len())
    }

    pub fn zero(&self, range: Range<u64>) -> io::Result<()> {
        range.clone().step_by(MAX_ZERO_BYTES as usize).try_for_each(|offset| {
            let length = MAX_ZERO_BYTES.min(range.end - offset) as usize;
            // SAFETY: the handle is open.
            whole(
                unsafe {
                    (self.client.library.rbd_write_zeroes)(self.handle, offset, length, 0, 0)
                },
                length,
            )
        })
    }
}

/// librbd cuts a transfer short at the end of the image.
fn whole(result: isize, length: usize) -> io::Result<()> {
    if check(result)? == length { Ok(()) } else { Err(Errno::IO.into()) }
}

impl Drop for Image {
    /// Gives up the lock. This blocks.
    fn drop(&mut self) {
        // SAFETY: a channel keeps its image until its operations have ended.
        unsafe { (self.client.library.rbd_close)(self.handle) };
    }
}

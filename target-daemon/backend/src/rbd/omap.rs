//! The keys and values of one RADOS object, which Ceph calls its omap.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::{io, ptr};

use rustix::io::Errno;

use super::client::Client;
use super::library::{Handle, c_text, check, copy_of};

const CREATE_IDEMPOTENT: c_int = 0;
const COMPARE_EQUAL: u8 = 1;

pub type Omap = BTreeMap<String, Vec<u8>>;

/// Changes that are made together or not at all. An empty value stands for a missing key.
#[derive(Default)]
pub struct Transaction {
    /// The values that keys must have.
    pub expected: Omap,
    pub new: Omap,
}

impl Client {
    /// Creates the object if it is missing. False if a key did not have its expected value.
    pub fn commit(&self, object: &str, transaction: &Transaction) -> io::Result<bool> {
        let (library, object, null) = (self.library, c_text(object)?, ptr::null_mut());
        // SAFETY: the operation copies each key and value, whose lengths are their own, and is
        // released once. A null pointer declines a result.
        let result = unsafe {
            let operation = (library.rados_create_write_op)();
            (library.rados_write_op_create)(operation, CREATE_IDEMPOTENT, ptr::null());
            for (key, value) in &transaction.expected {
                let compare = library.rados_write_op_omap_cmp2;
                let (start, length) = (value.as_ptr(), value.len());
                compare(operation, key.as_ptr(), COMPARE_EQUAL, start, key.len(), length, null);
            }
            for (key, value) in &transaction.new {
                let (keys, lengths) = (&key.as_ptr(), &key.len());
                if value.is_empty() {
                    (library.rados_write_op_omap_rm_keys2)(operation, keys, lengths, 1);
                } else {
                    let set = library.rados_write_op_omap_set2;
                    set(operation, keys, &value.as_ptr(), lengths, &value.len(), 1);
                }
            }
            let operate = library.rados_write_op_operate;
            let result = operate(operation, self.pool, object.as_ptr(), null.cast(), 0);
            (library.rados_release_write_op)(operation);
            result
        };
        match check(result) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::CANCELED) => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// The keys that start with `prefix`. Up to 1,024 are read at one instant.
    pub fn read_prefix(&self, object: &str, prefix: &str) -> io::Result<Omap> {
        let (prefix, mut all, mut has_more) = (c_text(prefix)?, Omap::new(), 1);
        while has_more != 0 {
            let after = c_text(all.last_key_value().map_or("", |it| it.0))?;
            let (get, more) = (self.library.rados_read_op_omap_get_vals2, &raw mut has_more);
            // SAFETY: the texts are copied, and `has_more` outlives the operation.
            let part = self.read(object, |operation, found| unsafe {
                get(operation, after.as_ptr(), prefix.as_ptr(), 1024, found, more, ptr::null_mut())
            })?;
            has_more *= u8::from(!part.is_empty());
            all.extend(part);
        }
        Ok(all)
    }

    /// Those of `keys` that exist, at one instant.
    pub fn read_keys(&self, object: &str, keys: &[&str]) -> io::Result<Omap> {
        let (starts, lengths): (Vec<_>, Vec<_>) =
            keys.iter().map(|key| (key.as_ptr(), key.len())).unzip();
        let get = self.library.rados_read_op_omap_get_vals_by_keys2;
        // SAFETY: both lists have an item for each key, and the keys are copied.
        self.read(object, |operation, found| unsafe {
            get(operation, starts.as_ptr(), keys.len(), lengths.as_ptr(), found, ptr::null_mut())
        })
    }

    /// Runs the read that `ask` adds to an operation. A missing object has no keys.
    fn read(&self, object: &str, ask: impl FnOnce(Handle, *mut Handle)) -> io::Result<Omap> {
        let (library, object, mut omap) = (self.library, c_text(object)?, Omap::new());
        // SAFETY: `ask` makes the iterator, whose keys and values last until it is ended. It is
        // only read after a success. It and the operation are freed once.
        let result = unsafe {
            let (operation, mut found) = ((library.rados_create_read_op)(), ptr::null_mut());
            ask(operation, &mut found);
            let result = (library.rados_read_op_operate)(operation, self.pool, object.as_ptr(), 0);
            let (mut key, mut value, mut lengths) = (ptr::null(), ptr::null(), (0, 0));
            let next = library.rados_omap_get_next2;
            while result >= 0
                && next(found, &mut key, &mut value, &mut lengths.0, &mut lengths.1) == 0
                && !key.is_null()
            {
                let key = String::from_utf8_lossy(&copy_of(key, lengths.0)).into_owned();
                omap.insert(key, copy_of(value, lengths.1));
            }
            (library.rados_release_read_op)(operation);
            (library.rados_omap_get_end)(found);
            result
        };
        match check(result) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(omap),
        }
    }

    pub fn remove_object(&self, object: &str) -> io::Result<()> {
        let object = c_text(object)?;
        // SAFETY: the handle is open, and the text is only read.
        check(unsafe { (self.library.rados_remove)(self.pool, object.as_ptr()) }).map(drop)
    }
}

//! Python's buffers, as memory that a transfer can use.

use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use farblock_core::bindings::{Registration, UserSlice};
use farblock_core::frontend::lock;
use pyo3::buffer::PyBuffer;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PySlice};

use crate::error::invalid;

/// Memory that stays valid and in place for as long as this lives. Whoever lends its slice must keep
/// this until the request has ended.
pub struct Held {
    pub slice: UserSlice,
    _owner: Box<dyn Send + Sync>,
}

impl Held {
    /// Takes a [`DmaBuf`], or a flat view of bytes.
    pub fn of(object: &Bound<'_, PyAny>, is_filled: bool) -> PyResult<Self> {
        if let Ok(dma_buf) = object.cast::<DmaBuf>() {
            let DmaBuf { slice, registration } = dma_buf.get();
            return Ok(Self { slice: *slice, _owner: Box::new(registration.clone()) });
        }
        let buffer = PyBuffer::<u8>::get(object)?;
        if !buffer.is_c_contiguous() || is_filled && buffer.readonly() {
            return Err(invalid(
                "the buffer is read-only. Give a writable one, such as a bytearray",
            ));
        }
        let start = NonNull::new(buffer.buf_ptr().cast()).unwrap_or(NonNull::dangling());
        let memory = NonNull::slice_from_raw_parts(start, buffer.len_bytes());
        // SAFETY: an object keeps its memory in place while it exports that.
        let slice = unsafe {
            if buffer.readonly() {
                UserSlice::read_only(memory)
            } else {
                UserSlice::writable(memory)
            }
        };
        Ok(Self { slice, _owner: Box::new(buffer) })
    }

    /// New bytes with no contents yet. Nobody may see them unless a read has filled them.
    pub fn new_bytes(py: Python<'_>, length: isize) -> PyResult<(Self, Py<PyBytes>)> {
        // SAFETY: without a source, the call makes bytes that their maker may fill.
        unsafe {
            let new = ffi::PyBytes_FromStringAndSize(ptr::null(), length);
            let bytes = Bound::from_owned_ptr_or_err(py, new)?.cast_into::<PyBytes>()?.unbind();
            let start = NonNull::new_unchecked(ffi::PyBytes_AsString(new).cast());
            let slice = UserSlice::writable(NonNull::slice_from_raw_parts(start, length as usize));
            Ok((Self { slice, _owner: Box::new(bytes.clone_ref(py)) }, bytes))
        }
    }
}

/// Calls `use_it` with a descriptor that Python has passed.
pub fn with_descriptor<T>(fd: RawFd, use_it: impl FnOnce(BorrowedFd<'_>) -> T) -> PyResult<T> {
    if fd < 0 {
        return Err(invalid(format!("{fd} is not a descriptor")));
    }
    // SAFETY: it is only duplicated, which fails if it is not open.
    Ok(use_it(unsafe { BorrowedFd::borrow_raw(fd) }))
}

/// Registered memory.
#[pyclass(frozen, module = "farblock._native")]
pub struct Region(pub Mutex<Option<(Registration, Held)>>);

#[pymethods]
impl Region {
    fn close(&self, py: Python<'_>) {
        let taken = lock(&self.0).take();
        if let Some((registration, _memory)) = taken {
            py.detach(|| drop(registration));
        }
    }
}

/// Part of a dma-buf. It can be sliced, and stays registered while any slice of it lives.
#[pyclass(frozen, module = "farblock")]
pub struct DmaBuf {
    slice: UserSlice,
    registration: Arc<Registration>,
}

impl From<Registration> for DmaBuf {
    fn from(registration: Registration) -> Self {
        Self { slice: registration.memory(), registration: registration.into() }
    }
}

#[pymethods]
impl DmaBuf {
    fn __len__(&self) -> usize {
        self.slice.len()
    }

    fn __getitem__(&self, range: &Bound<'_, PySlice>) -> PyResult<Self> {
        let range = range.indices(self.slice.len() as isize)?;
        if range.step != 1 {
            return Err(invalid("a slice of a dma-buf takes no step"));
        }
        let slice = self.slice.split_at(range.start as usize).1.split_at(range.slicelength).0;
        Ok(Self { slice, registration: self.registration.clone() })
    }
}

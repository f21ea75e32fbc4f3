//! The objects to which a program holds pointers.

use std::cell::UnsafeCell;
use std::ops::Deref;
use std::sync::Arc;

use crate::report::breach;

/// A C structure that the program sees, followed by the card's own state.
///
/// The program holds one reference to it, and so does each object that depends on it.
#[repr(C)]
pub struct Object<Raw, State> {
    raw: UnsafeCell<Raw>,
    state: State,
}

// SAFETY: the C structure is reached only through raw pointers, under the rules of the C interface.
unsafe impl<Raw, State: Send> Send for Object<Raw, State> {}
// SAFETY: as above.
unsafe impl<Raw, State: Sync> Sync for Object<Raw, State> {}

impl<Raw, State> Object<Raw, State> {
    pub fn new(raw: Raw, state: State) -> Arc<Self> {
        Arc::new(Self { raw: raw.into(), state })
    }

    pub fn raw(&self) -> *mut Raw {
        self.raw.get()
    }

    /// Makes this reference the program's.
    pub fn into_raw(self: Arc<Self>) -> *mut Raw {
        Arc::into_raw(self).cast_mut().cast()
    }

    /// # Safety
    /// `raw` must have come from [`Self::into_raw`], and not be destroyed during `'a`.
    pub unsafe fn borrow<'a>(raw: *mut Raw) -> &'a Self {
        // SAFETY: the caller vouches for it.
        unsafe { &*raw.cast() }
    }

    /// A reference for an object that depends on this one.
    ///
    /// # Safety
    /// As for [`Self::borrow`].
    pub unsafe fn share(raw: *mut Raw) -> Arc<Self> {
        // SAFETY: the program's reference keeps it alive.
        unsafe {
            Arc::increment_strong_count(raw.cast::<Self>());
            Arc::from_raw(raw.cast())
        }
    }

    /// Takes the program's reference back. It must be the last.
    ///
    /// # Safety
    /// As for [`Self::borrow`], and the program must not use `raw` again.
    pub unsafe fn destroy(raw: *mut Raw, what: &str) {
        // SAFETY: the caller vouches for it.
        let object = unsafe { Arc::from_raw(raw.cast::<Self>()) };
        if Arc::strong_count(&object) > 1 {
            breach!("a {what} was destroyed while other objects still use it");
        }
    }
}

impl<Raw, State> Deref for Object<Raw, State> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

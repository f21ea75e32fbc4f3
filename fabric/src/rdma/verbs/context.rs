//! An open device, as the library has it, and its asynchronous events.

use std::ffi::{CStr, OsStr, c_char};
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::{io, slice};

use super::library::{self, checked, library};
use super::sys;
use crate::fork::ProcessLocal;

/// An open device. It stays valid for the life of the process, even once the device is removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Context(NonNull<sys::ibv_context>);

// SAFETY: libibverbs's calls are thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// What an asynchronous event is about.
#[derive(Clone, Copy)]
pub(super) enum Subject {
    /// With its context, which is the serial number of a reactor's device, and its QP number.
    QueuePair {
        serial: usize,
        number: u32,
    },
    Port(u8),
    /// The device, or one of its completion queues or shared receive queues.
    Other,
}

impl Context {
    /// Opens every device. The list is never freed, so the library never closes any of them.
    pub(super) fn all() -> Vec<Self> {
        /// They stay in sight, or an application's leak checker would report them.
        static LISTS: ProcessLocal<Mutex<Vec<usize>>> = ProcessLocal::new(Mutex::default);
        let mut count = 0;
        // SAFETY: unless it is null, the list has that many contexts.
        unsafe {
            let Some(list) = NonNull::new(library().rdma_get_devices(&mut count)) else {
                return Vec::new();
            };
            LISTS.lock().unwrap().push(list.addr().get());
            let contexts = slice::from_raw_parts(list.as_ptr(), count as usize);
            contexts.iter().filter_map(|&raw| NonNull::new(raw).map(Self)).collect()
        }
    }

    /// # Safety
    /// `raw` must be null or an ID's. Until [`Self::all`] has listed it, it lives only as long as
    /// that ID.
    pub(super) unsafe fn of_id(raw: *mut sys::ibv_context) -> Option<Self> {
        NonNull::new(raw).map(Self)
    }

    pub(super) fn raw(self) -> *mut sys::ibv_context {
        self.0.as_ptr()
    }

    fn device(&self) -> &sys::ibv_device {
        // SAFETY: the context keeps its device, which never changes.
        unsafe { &*(*self.raw()).device }
    }

    pub(super) fn name(self) -> String {
        text(&self.device().name).to_string_lossy().into()
    }

    /// Its folder in sysfs, which is the first thing to go when the device is removed.
    pub(super) fn sysfs_path(self) -> PathBuf {
        text(&self.device().dev_path).into()
    }

    pub(super) fn is_iwarp(self) -> bool {
        self.device().transport_type == sys::IBV_TRANSPORT_IWARP
    }

    pub(super) fn limits(self) -> io::Result<sys::ibv_device_attr> {
        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the device is open.
        checked(unsafe { library().ibv_query_device(self.raw(), &mut limits) })?;
        Ok(limits)
    }

    /// The provider's data-path functions, which the library's header calls inline.
    #[inline]
    pub(super) fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the device is open, and this table never changes.
        unsafe { &(*self.raw()).ops }
    }

    /// The descriptor that is readable while an asynchronous event waits.
    pub(super) fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the library never closes it.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).async_fd) }
    }

    pub(super) fn never_wait_for_events(self) -> io::Result<()> {
        library::never_block(self.events().as_raw_fd())
    }

    pub(super) fn next_event(self) -> io::Result<(sys::ibv_event_type, Subject)> {
        let mut event = sys::ibv_async_event::default();
        // SAFETY: the device is open. The kind of event says which member of the union is set, and
        // a queue pair is not destroyed until its events are acknowledged.
        unsafe {
            checked(library().ibv_get_async_event(self.raw(), &mut event))?;
            let subject = match event.event_type {
                sys::IBV_EVENT_QP_FATAL..=sys::IBV_EVENT_PATH_MIG_ERR
                | sys::IBV_EVENT_QP_LAST_WQE_REACHED => {
                    let pair = event.element.qp;
                    Subject::QueuePair { serial: (*pair).qp_context.addr(), number: (*pair).qp_num }
                }
                sys::IBV_EVENT_PORT_ACTIVE | sys::IBV_EVENT_PORT_ERR => {
                    Subject::Port(event.element.port_num as u8)
                }
                _ => Subject::Other,
            };
            library().ibv_ack_async_event(&mut event);
            Ok((event.event_type, subject))
        }
    }

    /// Lets go of a device that has been removed. Some drivers cannot finish a removal until that
    /// is done, and librdmacm never closes a machine's last device. So its descriptors are
    /// replaced, and later calls on them fail.
    pub(super) fn release(self) -> io::Result<()> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        // SAFETY: the library never closes these, so they are still the device's.
        unsafe {
            for descriptor in [(*self.raw()).cmd_fd, (*self.raw()).async_fd] {
                checked(libc::dup3(null.as_raw_fd(), descriptor, libc::O_CLOEXEC).min(0))?;
            }
        }
        Ok(())
    }
}

fn text(field: &[c_char]) -> &OsStr {
    let bytes = zerocopy::IntoBytes::as_bytes(field);
    OsStr::from_bytes(CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes))
}

//! Waking a reactor from another thread, with a system call only if it is asleep.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::task::Wake;

use rustix::event::{EventfdFlags, eventfd};

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const WOKEN: u8 = 2;

pub(crate) struct EventFdWaker {
    state: AtomicU8,
    /// Never read: each write wakes the ring's watch, whatever the count is.
    event: OwnedFd,
}

impl EventFdWaker {
    pub(crate) fn new() -> io::Result<Arc<Self>> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self { state: AtomicU8::new(AWAKE), event }))
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.event.as_raw_fd()
    }

    /// Says that the reactor is about to sleep. False if it must not, because it has been woken.
    pub(crate) fn prepare_to_sleep(&self) -> bool {
        self.state.compare_exchange(AWAKE, ASLEEP, AcqRel, Acquire).is_ok()
    }

    /// Says that the reactor is awake, and whether it has been woken since it last asked.
    #[inline]
    pub(crate) fn take_wake(&self) -> bool {
        self.state.load(Relaxed) != AWAKE && self.state.swap(AWAKE, AcqRel) == WOKEN
    }
}

impl Wake for EventFdWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, AcqRel) == ASLEEP {
            // This fails only when the count is about to overflow 64 bits.
            _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }
}

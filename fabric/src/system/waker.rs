//! Waking a reactor from another thread, with a system call only if it is asleep.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::Wake;

use rustix::event::{EventfdFlags, eventfd};

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
/// The thread waits for the notifier, and not in the ring.
const ASLEEP_ELSEWHERE: u8 = 2;
const WOKEN: u8 = 3;

pub(crate) struct EventFdWaker {
    state: AtomicU8,
    /// Never read: each write wakes the ring's watch, whatever the count is.
    event: OwnedFd,
    /// The ring signals this one. It would do so for `event` too, but milliseconds late.
    notifier: OnceLock<OwnedFd>,
}

fn new_event() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

impl EventFdWaker {
    pub(crate) fn new() -> io::Result<Arc<Self>> {
        let (event, notifier) = (new_event()?, OnceLock::new());
        Ok(Arc::new(Self { state: AtomicU8::new(AWAKE), event, notifier }))
    }

    /// The notifier, which is made at the first call and then given to `register`.
    pub(crate) fn notifier(
        &self,
        register: impl FnOnce(RawFd) -> io::Result<()>,
    ) -> io::Result<BorrowedFd<'_>> {
        if let Some(notifier) = self.notifier.get() {
            return Ok(notifier.as_fd());
        }
        let notifier = new_event()?;
        register(notifier.as_raw_fd())?;
        Ok(self.notifier.get_or_init(|| notifier).as_fd())
    }

    pub(crate) fn clear_notifier(&self) {
        self.notifier.get().map(|notifier| rustix::io::read(notifier, &mut [0; 8]));
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.event.as_raw_fd()
    }

    /// Says that the reactor is about to sleep. False if it must not, because it has been woken.
    pub(crate) fn prepare_to_sleep(&self, is_elsewhere: bool) -> bool {
        let asleep = if is_elsewhere { ASLEEP_ELSEWHERE } else { ASLEEP };
        self.state.compare_exchange(AWAKE, asleep, AcqRel, Acquire).is_ok()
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
        let event = match self.state.swap(WOKEN, AcqRel) {
            ASLEEP => Some(&self.event),
            ASLEEP_ELSEWHERE => self.notifier.get(),
            _ => None,
        };
        // This fails only when the count is about to overflow 64 bits.
        event.map(|event| rustix::io::write(event, &1u64.to_ne_bytes()));
    }
}

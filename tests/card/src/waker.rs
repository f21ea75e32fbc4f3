//! What the card's thread sleeps on: sockets, and a descriptor by which other threads wake it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use rustix::io;

/// The token of the descriptor that [`wake`] writes to.
const WAKE_TOKEN: u64 = 0;

struct Waker {
    epoll: OwnedFd,
    eventfd: OwnedFd,
    /// The thread is going to look at every queue again, so it needs no waking.
    is_woken: AtomicBool,
}

static WAKER: LazyLock<Waker> = LazyLock::new(|| {
    let open = || {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &eventfd, epoll::EventData::new_u64(WAKE_TOKEN), epoll::EventFlags::IN)?;
        io::Result::Ok(Waker { epoll, eventfd, is_woken: AtomicBool::new(false) })
    };
    open().expect("the card needs two descriptors for its thread")
});

/// Makes the card's thread look at every queue.
pub fn wake() {
    if !WAKER.is_woken.swap(true, SeqCst) {
        _ = io::write(&WAKER.eventfd, &1_u64.to_ne_bytes());
    }
}

/// Makes [`sleep`] give `token` while `socket` is readable.
pub fn watch(socket: impl AsFd, token: usize) -> io::Result<()> {
    epoll::add(&WAKER.epoll, socket, epoll::EventData::new_u64(token as u64), epoll::EventFlags::IN)
}

pub fn unwatch(socket: impl AsFd) {
    _ = epoll::delete(&WAKER.epoll, socket);
}

/// Gives the tokens of the readable sockets.
pub fn sleep(timeout: Option<Duration>) -> Vec<usize> {
    let timeout = timeout.map(|timeout| Timespec::try_from(timeout).unwrap());
    let mut events = Vec::with_capacity(64);
    // It is interrupted when the process is stopped and continued.
    _ = epoll::wait(&WAKER.epoll, spare_capacity(&mut events), timeout.as_ref());
    let mut tokens = Vec::from_iter(events.iter().map(|event| event.data.u64() as usize));
    if let Some(index) = tokens.iter().position(|&token| token == WAKE_TOKEN as usize) {
        tokens.remove(index);
        _ = io::read(&WAKER.eventfd, &mut [0; 8]);
        WAKER.is_woken.store(false, SeqCst);
    }
    tokens
}

/// Opens the descriptors now, so that the process's count of them does not change later.
pub fn open() {
    LazyLock::force(&WAKER);
}

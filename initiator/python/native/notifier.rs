//! Telling an asyncio loop which of its calls can go on.

use std::mem;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use farblock_core::frontend::lock;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

/// Its descriptor is readable while `take` has tokens to give.
#[pyclass(frozen, module = "farblock._native")]
pub struct Notifier(Arc<Shared>);

struct Shared {
    event: OwnedFd,
    woken: Mutex<Vec<u64>>,
}

struct Token(Arc<Shared>, u64);

impl Wake for Token {
    fn wake(self: Arc<Self>) {
        let mut woken = lock(&self.0.woken);
        woken.push(self.1);
        if woken.len() == 1 {
            // This fails only when the count is about to overflow 64 bits.
            _ = rustix::io::write(&self.0.event, &1u64.to_ne_bytes());
        }
    }
}

impl Notifier {
    pub fn waker(&self, token: u64) -> Waker {
        Arc::new(Token(self.0.clone(), token)).into()
    }
}

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> std::io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Shared { event, woken: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.event.as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        let mut woken = lock(&self.0.woken);
        _ = rustix::io::read(&self.0.event, &mut [0; 8]);
        mem::take(&mut woken)
    }
}

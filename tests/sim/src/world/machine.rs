//! One thread's [`Io`]. Its turns never wait: they note when the thread would have woken.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use farblock_fabric::io::{Event, Io};
use farblock_fabric::{Buf, PoolSize, Purpose, Timestamp, UserSlice};

use super::backend::RUNNING;
use super::{Shared, ThreadId};

/// One thread's view of the world.
pub struct Machine {
    pub(super) world: Shared,
    /// The thread.
    pub id: ThreadId,
}

impl Machine {
    /// A new thread, with a pool of this size.
    pub fn new(world: &Shared, size: PoolSize) -> Self {
        Self { id: world.borrow_mut().spawn(size), world: world.clone() }
    }
}

impl Io for Machine {
    fn now(&self) -> Timestamp {
        self.world.borrow().now
    }

    fn allocate(&mut self, purpose: Purpose, bytes: usize) -> Option<Buf> {
        self.world.borrow_mut().threads[self.id.0].allocate(purpose, bytes)
    }

    fn lend(&mut self, memory: UserSlice, region: Option<u16>) -> Buf {
        self.world.borrow().threads[self.id.0].pool.lend(memory, region)
    }

    fn capacity(&self, purpose: Purpose) -> usize {
        self.world.borrow().threads[self.id.0].pool.limit_bytes(purpose)
    }

    fn poll(&mut self, deadline: Timestamp) {
        RUNNING.set(Some((Rc::downgrade(&self.world), self.id)));
        let world = &mut *self.world.borrow_mut();
        let thread = &mut world.threads[self.id.0];
        if thread.bell.0.swap(false, Relaxed) {
            thread.events.push_back(Event::Woken);
        }
        // The caller chose its deadline before it saw these events, so it must choose again.
        thread.due = if thread.events.is_empty() { deadline } else { Timestamp::default() };
    }

    fn event(&mut self) -> Option<Event> {
        self.world.borrow_mut().threads[self.id.0].events.pop_front()
    }

    fn waker(&self) -> Waker {
        self.world.borrow().threads[self.id.0].bell.clone().into()
    }
}

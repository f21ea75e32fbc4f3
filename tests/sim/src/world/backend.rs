//! A simulated drive as the target's [`Backend`].

use std::cell::RefCell;
use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use farblock_backend::{
    Abilities, Backend, Channel, CompletionPort, Completions, DiskCompletion, DiskRequest, Errno,
};
use slab::Slab;

use super::{ThreadId, World};

const MAX_BYTES: u64 = 8 << 20;

thread_local! {
    /// The simulated thread that polled last, and so is running. A backend is shared among real
    /// threads, so it cannot hold the world itself.
    pub(super) static RUNNING: RefCell<Option<(Weak<RefCell<World>>, ThreadId)>> = const { RefCell::new(None) };
}

/// The backend of the drive with this index in [`World::drives`].
pub fn backend(drive: usize) -> Arc<dyn Backend> {
    Arc::new(SimulatedDrive(drive))
}

#[derive(Debug)]
struct SimulatedDrive(usize);

impl Backend for SimulatedDrive {
    fn abilities(&self) -> Abilities {
        Abilities { discards_to_zeroes: true, is_persistent: false, max_bytes: Some(MAX_BYTES) }
    }

    fn open_channel(&self, port: CompletionPort) -> Box<dyn Channel> {
        Box::new(SimulatedChannel {
            drive: self.0,
            running: 0,
            reply: Reply { port, ended: Rc::default() },
        })
    }

    fn bytes(&self) -> io::Result<u64> {
        Ok(MAX_BYTES)
    }

    fn flush(&self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// How the world ends an operation, as another thread would.
#[derive(Clone)]
pub(super) struct Reply {
    port: CompletionPort,
    ended: Rc<RefCell<Slab<DiskCompletion>>>,
}

impl Reply {
    pub(super) fn send(&self, completion: DiskCompletion) {
        let result = completion.result;
        self.port.post(self.ended.borrow_mut().insert(completion) as u32, result);
    }
}

struct SimulatedChannel {
    drive: usize,
    running: usize,
    reply: Reply,
}

impl Channel for SimulatedChannel {
    fn submit(&mut self, request: DiskRequest, _: &mut Completions) {
        let (world, thread) =
            RUNNING.with_borrow(Clone::clone).expect("a worker polls before it submits");
        let world = world.upgrade().expect("the worker's machine holds the world");
        world.borrow_mut().start_operation(thread, self.drive, request, self.reply.clone());
        self.running += 1;
    }

    fn thread_completed(&mut self, tag: u32, _: Result<(), Errno>, completions: &mut Completions) {
        self.running -= 1;
        completions.push_back(self.reply.ended.borrow_mut().remove(tag as usize));
    }

    fn is_idle(&self) -> bool {
        self.running == 0
    }
}

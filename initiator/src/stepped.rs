//! An initiator without threads, for the simulator and the fuzzer. This module is not part of the
//! library's API.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use farblock_fabric::io::Io;
use farblock_fabric::{Purpose, Timestamp};

use crate::control::{self, Executor};
use crate::engine::Engine;
use crate::polled::{Buffer, Completed, Operation};
use crate::session::{Claimed, Session, Terms};
use crate::{Address, DiscoveryEntry, Error, Host, NamespaceInfo, Nqn, Options};

/// The real [`discover`](crate::polled::discover), on an [`Io`] whose turns never wait.
pub struct Discovery<I: Io>(Executor<'static, I, Result<Vec<DiscoveryEntry>, Error>>);

impl<I: Io + 'static> Discovery<I> {
    /// Starts to connect.
    pub fn start(io: I, address: Address, host: Host, options: Options) -> Self {
        let terms = Terms { host, nqn: Nqn::discovery(), options, stays: false };
        Self(control::discovering(io, address, terms))
    }

    /// Gives it one turn. The last gives the outcome.
    pub fn turn(&mut self) -> Option<Result<Vec<DiscoveryEntry>, Error>> {
        self.0.turn()
    }
}

/// The real control thread, on an [`Io`] whose turns never wait. It stands for a whole process.
pub struct Subsystem<I: Io> {
    executor: Executor<'static, I, ()>,
    session: Arc<Session>,
    connected: Rc<OnceCell<Result<(), Error>>>,
}

impl<I: Io + 'static> Subsystem<I> {
    /// Starts to connect.
    pub fn connect(io: I, addresses: Vec<Address>, host: Host, nqn: Nqn, options: Options) -> Self {
        let terms = Terms { host, nqn, options, stays: true };
        Self::start(io, Session::new(terms, addresses, Arc::default()))
    }

    /// Starts to connect likewise, as the host's next process. It hears of the writes that this
    /// one's queues leave in flight.
    pub fn successor(&self, io: I) -> Self {
        let Session { terms, addresses, book, .. } = &*self.session;
        Self::start(io, Session::new(terms.clone(), addresses.clone(), book.clone()))
    }

    fn start(io: I, session: Session) -> Self {
        let session = Arc::new(session);
        let connected = Rc::<OnceCell<_>>::default();
        let outcome = connected.clone();
        let executor = control::attend(io, session.clone(), move |it| _ = outcome.set(it));
        Self { executor, session, connected }
    }

    /// Gives the control thread one turn. True if that was its last.
    pub fn turn(&mut self) -> bool {
        self.executor.turn().is_some()
    }

    /// How connecting went, once that is known.
    pub fn connected(&self) -> Option<&Result<(), Error>> {
        self.connected.get()
    }

    /// Its namespaces as they are now.
    pub fn namespaces(&self) -> Vec<NamespaceInfo> {
        self.session.view().namespaces.values().map(|namespace| namespace.info.clone()).collect()
    }

    /// A queue, as for another thread.
    pub fn queue(&self, io: I) -> Queue<I> {
        Queue(Engine::new(io, self.session.clone()))
    }

    /// Treats the reservation that the host holds with `key` as a claim.
    pub fn claim(&self, nsid: u32, key: u64) {
        let (name, id) = (format!("namespace {nsid}"), self.session.terms.host.id());
        self.session.claim(nsid, Claimed::new(name, id, move |it| it == key));
    }

    /// Starts to disconnect.
    pub fn close(&self) {
        self.session.close();
    }
}

/// The core of a [`polled::Queue`](crate::polled::Queue), with the same methods.
pub struct Queue<I: Io>(Engine<I>);

#[expect(missing_docs, reason = "they are those of the polled queue")]
impl<I: Io> Queue<I> {
    pub fn confirming(mut self) -> Self {
        self.0.confirm_writes();
        self
    }

    pub fn buffer(&mut self, bytes: usize) -> Option<Buffer> {
        self.0.io.allocate(Purpose::Transfer, bytes).map(Buffer)
    }

    pub fn submit(&mut self, nsid: u32, operation: Operation, token: u64) {
        self.0.submit(nsid, operation, token, None);
    }

    pub fn turn(&mut self) {
        self.0.wait_once(Timestamp::NEVER);
    }

    pub fn completion(&mut self) -> Option<Completed> {
        self.0.completed.pop_front()
    }
}

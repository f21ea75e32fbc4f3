//! The real initiator without its threads. Each is polled by hand, on an [`Io`] that never waits.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use farblock::{Address, DiscoveryEntry, Error, Host, NamespaceInfo, Nqn, Options};
pub use farblock_core::protocol::Engine;
use farblock_core::protocol::{self, ClaimState, ConnectParams, Executor, OrphanRegistry, Session};
use farblock_fabric::io::Io;

/// The reading of one discovery log. Its last poll gives the outcome.
pub type Discovery<I> = Executor<'static, I, Result<Vec<DiscoveryEntry>, Error>>;

/// Starts to read the discovery log at `address`.
pub fn discover<I: Io + 'static>(io: I, address: Address, options: &Options) -> Discovery<I> {
    let params = ConnectParams::new(&Nqn::discovery(), options).expect("the options are valid");
    protocol::read_discovery_log(io, address, params)
}

/// What every process of one host connects with.
#[derive(Clone)]
struct Setup {
    host: Host,
    params: ConnectParams,
    addresses: Vec<Address>,
    orphans: Arc<Mutex<OrphanRegistry>>,
}

/// The admin thread of one subsystem. It stands for a whole process.
pub struct Subsystem<I: Io> {
    admin: Executor<'static, I, ()>,
    session: Arc<Session>,
    connected: Rc<OnceCell<Result<(), Error>>>,
    setup: Setup,
}

impl<I: Io + 'static> Subsystem<I> {
    /// Starts to connect.
    pub fn connect(io: I, addresses: Vec<Address>, host: Host, nqn: Nqn, options: Options) -> Self {
        let params = ConnectParams::new(&nqn, &options.host(host.clone()));
        let params = params.expect("the options are valid");
        Self::start(io, Setup { host, params, addresses, orphans: Arc::default() })
    }

    /// Starts to connect as the host's next process, which hears of the writes that this one's
    /// queues leave in flight.
    pub fn successor(&self, io: I) -> Self {
        Self::start(io, self.setup.clone())
    }

    fn start(io: I, setup: Setup) -> Self {
        let Setup { params, addresses, orphans, .. } = setup.clone();
        let session = Arc::new(Session::new(params, addresses, orphans));
        let connected = Rc::<OnceCell<_>>::default();
        let outcome = connected.clone();
        let admin = protocol::run_admin(io, session.clone(), move |it| _ = outcome.set(it));
        Self { admin, session, connected, setup }
    }

    /// Polls the admin thread once. True if it has ended.
    pub fn turn(&mut self) -> bool {
        self.admin.poll().is_some()
    }

    /// How connecting went, once that is known.
    pub fn connected(&self) -> Option<&Result<(), Error>> {
        self.connected.get()
    }

    /// Its namespaces as they are now.
    pub fn namespaces(&self) -> Vec<NamespaceInfo> {
        self.session.namespaces()
    }

    /// The I/O queues of one more thread.
    pub fn queue(&self, io: I) -> Engine<I> {
        Engine::new(io, self.session.clone())
    }

    /// Treats the reservation that the host holds with `key` as a claim.
    pub fn claim(&self, nsid: u32, key: u64) {
        let (name, host_id) = (format!("namespace {nsid}"), self.setup.host.id());
        self.session.claim(nsid, ClaimState::new(name, host_id, move |held| held == key));
    }

    /// Starts to disconnect.
    pub fn close(&self) {
        self.session.close();
    }
}

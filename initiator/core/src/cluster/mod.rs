//! One view of many targets: the discovery services that referrals lead to, and what they list.
//!
//! `chart` decides whom to ask, `control::crawl` asks them, and `plan` makes paths of the answers.

mod chart;
mod plan;

use std::ops::ControlFlow;
use std::slice;
use std::time::Duration;

use farblock_fabric::{CHUNK_BYTES, PoolSize, Reactor, Role, memlock};

pub use self::chart::DiscoveryGraph;
pub(crate) use self::chart::Log;
pub use self::plan::{ProbeResults, SubsystemPlan, plan};
use crate::control::crawl::{self, AT_ONCE, PAGE_BYTES};
use crate::session::ConnectParams;
use crate::{Address, DiscoveryEntry, Error, Nqn, Options};

/// The longest that a first look at a cluster takes, however slow its chains of referrals are.
pub const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(60);

/// What discovery pins where locked memory is scarce, since the I/O queues need it more.
const SCARCE_BYTES: usize = 256 << 10;

/// What a discovery service offers this host, together with all that its referrals lead to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cluster {
    /// Each entry once, the referrals too. Those of the nearest services come first.
    pub entries: Vec<DiscoveryEntry>,
    /// The services whose entries are missing, and why.
    pub unanswered: Vec<(Address, Error)>,
    /// The referrals on a transport that this machine lacks.
    pub skipped: Vec<Address>,
}

/// Lists what the discovery service at `address` and those that it refers to offer this host. It
/// fails only if that first one does not answer. Blocks, for a bounded time.
pub fn discover_cluster(address: &Address, options: &Options) -> Result<Cluster, Error> {
    let chart = survey(slice::from_ref(address), options)?;
    chart.failure(address).cloned().map_or_else(|| Ok(chart.cluster()), Err)
}

/// Asks each node that `roots` lead to, once.
pub(crate) fn survey(roots: &[Address], options: &Options) -> Result<DiscoveryGraph, Error> {
    let (chart, terms) = prepare(roots, options)?;
    Ok(crawl::crawl(reactor()?, chart, terms, Some(DISCOVERY_TIMEOUT), |chart| {
        if chart.is_some_and(DiscoveryGraph::is_settled) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }))
}

/// A thread that stays connected to every node. Dropping this ends it.
pub struct DiscoveryWatcher {
    alive: Option<std::sync::Arc<()>>,
    waker: std::task::Waker,
}

impl DiscoveryWatcher {
    /// Gives `tell` the chart whenever it has changed.
    pub fn start(
        roots: &[Address],
        options: &Options,
        tell: impl Fn(DiscoveryGraph) + Send + 'static,
    ) -> Result<Self, Error> {
        use std::sync::{Arc, mpsc};

        use farblock_fabric::io::Io;

        use crate::workers;

        let (chart, terms) = prepare(roots, options)?;
        let (alive, (report, started)) = (Arc::new(()), mpsc::channel());
        let wanted = Arc::downgrade(&alive);
        workers::spawn("farblock-watch", move || match reactor() {
            Ok(reactor) => {
                _ = report.send(Ok(reactor.waker()));
                crawl::crawl(
                    reactor,
                    chart,
                    ConnectParams { stays: true, ..terms },
                    None,
                    |chart| {
                        chart.cloned().into_iter().for_each(&tell);
                        if wanted.strong_count() == 0 {
                            ControlFlow::Break(())
                        } else {
                            ControlFlow::Continue(())
                        }
                    },
                );
            }
            Err(error) => _ = report.send(Err(error)),
        })?;
        Ok(Self { alive: Some(alive), waker: started.recv().map_err(|_| workers::lost_thread())?? })
    }
}

impl Drop for DiscoveryWatcher {
    fn drop(&mut self) {
        self.alive = None;
        self.waker.wake_by_ref();
    }
}

fn prepare(roots: &[Address], options: &Options) -> Result<(DiscoveryGraph, ConnectParams), Error> {
    Ok((
        DiscoveryGraph::new(roots, options.follow_referrals),
        ConnectParams::new(&Nqn::discovery(), options)?,
    ))
}

/// It has a buffer for each node that is being asked, so that a silent one starves no other.
fn reactor() -> Result<Reactor, Error> {
    let size = |capsule_bytes| PoolSize { transfer_bytes: CHUNK_BYTES, capsule_bytes };
    let ample = AT_ONCE * PAGE_BYTES;
    let is_scarce = memlock::limit().is_some_and(|limit| limit < 16 * ample as u64);
    Reactor::new(Role::Host, size(ample), size(if is_scarce { SCARCE_BYTES } else { ample }))
        .map(|reactor| reactor.with_plain_memory().without_spinning())
        .map_err(|error| Error::System(error.to_string()))
}

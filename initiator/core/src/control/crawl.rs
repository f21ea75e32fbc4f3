//! Asking the nodes of a chart, all on one thread, and staying with them to hear of changes.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use farblock_fabric::io::Io;
use farblock_fabric::survey;
use farblock_nvme::Command;
use farblock_nvme::admin::{AdminOpcode, EventMask, FeatureId, Features};
use futures_lite::FutureExt;

use super::controller::{Controller, Trouble, optional};
pub(crate) use super::discovery::PAGE_BYTES;
use super::discovery::{self, MOST_ENTRIES};
use super::hub::{Executor, Hub, until};
use super::path::{NO_ARGUMENTS, SCAN_PAUSE, keep_alive};
use crate::cluster::{DiscoveryGraph, Log};
use crate::session::{COMMAND_TIMEOUT, ConnectParams};
use crate::{Address, EntryKind, Transport};

/// How many nodes are being connected to at once.
pub(crate) const AT_ONCE: usize = 256;

/// The longest log of a node that the user did not name.
const MOST_REFERRED_ENTRIES: u64 = 1 << 13;

/// The least time that such a node gets, and the least between two polls.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Asks every node that `chart` has or gains: once, or for as long as this runs if the terms say
/// to stay. After each turn `look` gets the chart if that has changed, and may end it.
pub(crate) fn crawl<I: Io>(
    io: I,
    chart: DiscoveryGraph,
    terms: ConnectParams,
    limit: Option<Duration>,
    mut look: impl FnMut(Option<&DiscoveryGraph>) -> ControlFlow<()>,
) -> DiscoveryGraph {
    let hub = Hub::new(io);
    // A thousand hosts may stay with one node, so they beat a third as often as on a path.
    let patience = terms.options.keep_alive.max(LEAST_PATIENCE);
    let terms = ConnectParams { options: terms.options.keep_alive(3 * patience), ..terms };
    let crawler = Crawler {
        hub: hub.clone(),
        terms,
        patience,
        chart: chart.into(),
        changed: true.into(),
        connecting: 0.into(),
    };
    let mut visits = HashMap::<Address, Option<_>>::new();
    let crawling = poll_fn(|context| {
        for visit in visits.values_mut() {
            visit.take_if(|visit: &mut Pin<Box<_>>| FutureExt::poll(visit, context).is_ready());
        }
        let changed = crawler.changed.take();
        let mut chart = crawler.chart.borrow_mut();
        if changed {
            chart.redraw();
            visits.retain(|node, _| chart.has(node));
            for node in chart.nodes() {
                visits
                    .entry(node.clone())
                    .or_insert_with(|| Some(Box::pin(crawler.attend(node.clone()))));
            }
            hub.poll_again();
        }
        if look(changed.then_some(&chart)).is_break() { Poll::Ready(()) } else { Poll::Pending }
    });
    Executor::new(hub.clone(), crawling.or(hub.sleep(limit.unwrap_or(Duration::MAX)))).run();
    drop(visits);
    // Dropping an executor gives the connections that have just been closed a turn to end in.
    drop(Executor::new(hub, async {}));
    crawler.chart.into_inner()
}

struct Crawler<I> {
    hub: Rc<Hub<I>>,
    terms: ConnectParams,
    /// How long a referred node may take, and how often one without events is asked.
    patience: Duration,
    chart: RefCell<DiscoveryGraph>,
    changed: Cell<bool>,
    connecting: Cell<usize>,
}

/// One of the [`AT_ONCE`] places.
struct Place<'a, I: Io>(&'a Crawler<I>);

impl<I: Io> Drop for Place<'_, I> {
    fn drop(&mut self) {
        self.0.connecting.update(|count| count - 1);
        self.0.hub.poll_again();
    }
}

impl<I: Io> Crawler<I> {
    async fn attend(&self, node: Address) {
        let mut pause = FIRST_PAUSE;
        loop {
            let start = self.hub.now();
            match self.visit(&node).await {
                Ok(()) => pause = self.patience,
                Err(trouble) => {
                    self.record(&node, Err(trouble));
                    if self.hub.now() > start + 3 * self.patience {
                        pause = FIRST_PAUSE;
                    }
                }
            }
            if !self.terms.stays {
                return;
            }
            self.hub.sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// One connection. It ends well if the node is not to tell of changes, or can't.
    async fn visit(&self, node: &Address) -> Result<(), Trouble> {
        let (limit, most) = match self.chart.borrow().is_root(node) {
            true => (COMMAND_TIMEOUT, MOST_ENTRIES),
            false => (self.patience, MOST_REFERRED_ENTRIES),
        };
        let read = async |controller: &Controller<I>| {
            let entries = discovery::read(controller, most).await?;
            self.record(node, Ok(Log { reached: controller.endpoint.into(), entries }));
            Ok::<_, Trouble>(())
        };

        until(|| (self.connecting.get() < AT_ONCE).then_some(())).await;
        self.connecting.update(|count| count + 1);
        let place = Place(self);
        let first_reading = async {
            let controller = self.connect(node).await?;
            // Before the log is read, so that no change falls in between.
            let has_events = controller.terms.stays && subscribe(&controller).await?;
            read(&controller).await.map(|()| Some(controller).filter(|_| has_events))
        };
        let Some(controller) = self.hub.within(limit, first_reading).await? else { return Ok(()) };
        drop(place);

        let request = Command::new(AdminOpcode::EVENT_REQUEST.0, 0, NO_ARGUMENTS);
        let follow = async {
            while controller.exchange(request, &mut []).await?.status().is_success() {
                self.hub.sleep(SCAN_PAUSE).await;
                self.hub.within(limit, read(&controller)).await?;
            }
            Ok(())
        };
        follow.or(async { keep_alive::<_, Infallible>(&controller).await.map(drop) }).await
    }

    async fn connect(&self, node: &Address) -> Result<Controller<I>, Trouble> {
        match Controller::connect(&self.hub, node, &self.terms).await {
            // A service that cannot keep a connection may refuse one that asks for keep-alive.
            Err(Trouble::Other(_)) if self.terms.stays => {
                let terms = ConnectParams { stays: false, ..self.terms.clone() };
                Controller::connect(&self.hub, node, &terms).await
            }
            outcome => outcome,
        }
    }

    fn record(&self, node: &Address, outcome: Result<Log, Trouble>) {
        let mut chart = self.chart.borrow_mut();
        // Looking loads RDMA's libraries, which one node's own entries are no reason to do.
        let mut entries = outcome.iter().flat_map(|log| &log.entries);
        let gains_rdma = !chart.has_rdma
            && entries.any(|entry| {
                entry.address.transport() == Transport::Rdma
                    && (entry.kind == EntryKind::Referral || !chart.is_root(node))
            })
            && survey::devices().is_ok_and(|devices| devices.values().any(Result::is_ok));
        chart.has_rdma |= gains_rdma;
        let outcome = outcome.map_err(|trouble| trouble.into_error(node, &self.terms));
        if chart.record(node, outcome) || gains_rdma {
            self.changed.set(true);
        }
    }
}

/// Asks for an event whenever the log changes. False if the service has none.
async fn subscribe<I: Io>(controller: &Controller<I>) -> Result<bool, Trouble> {
    let mask = EventMask::new().with_discovery_changed(true).value();
    let feature = Features::new(FeatureId::EVENT_MASK, mask);
    Ok(controller.identity.events.discovery_changed()
        && optional(controller.ask(AdminOpcode::SET_FEATURES, feature).await)?.is_some())
}

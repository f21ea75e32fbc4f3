//! Keeps a mount's subsystems and paths in line with the cluster's discovery logs.
//!
//! One thread makes the decisions. Whatever may block runs on a thread of its own and reports back
//! with an [`Event`], so one slow subsystem holds up no other.

mod paths;
mod relocate;

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use farblock_core::frontend::{
    self, DISCOVERY_TIMEOUT, DiscoveryGraph, DiscoveryWatcher, ProbeResults, SubsystemPlan,
};
use farblock_core::{Address, Error, Location, Nqn, Options, PathState};

use crate::inodes::InodeTable;
use crate::names::Prefixes;
use crate::subsystem::{MountedSubsystem, SubsystemStatus};
use crate::threads::Threads;

/// Each subsystem takes memory and connections, and a discovery log may list any number.
const MAX_SUBSYSTEMS: usize = 1024;
const MAX_CONCURRENT_ATTEMPTS: usize = 64;
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// How often to check on whatever waits for a retry, or for a file to be closed.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Which subsystems an address without an NQN stands for. Paths come from the cluster either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Those of the target at that address.
    Target,
    /// Those of every target that its referrals lead to.
    Cluster,
}

pub enum Event {
    Discovery(DiscoveryGraph),
    Attempted(Attempt),
    /// The same namespaces are to be reached by other addresses. The sender awaits the outcome.
    Relocate(Vec<Location>, Sender<anyhow::Result<()>>),
    Stop,
}

/// The result of probing a subsystem's addresses, and of attaching it if it was not attached.
pub struct Attempt {
    nqn: Nqn,
    probes: ProbeResults,
    outcome: Option<Result<MountedSubsystem, Error>>,
}

#[derive(Default)]
struct SubsystemState {
    mounted: Option<Arc<MountedSubsystem>>,
    /// The index that is set aside for it until it is attached.
    index: Option<u32>,
    probes: ProbeResults,
    has_attempt_running: bool,
    /// Why it is not attached.
    failure: Option<Error>,
    backoff: Duration,
    retry_at: Option<Instant>,
    /// It was unlisted while in use and is listed again, but has yet to show the same data.
    is_relisted: bool,
}

pub struct Follower {
    locations: Vec<Location>,
    options: Options,
    scope: Scope,
    inodes: Arc<InodeTable>,
    threads: Arc<Threads>,
    pub sender: Sender<Event>,
    receiver: Receiver<Event>,
    _watcher: Option<DiscoveryWatcher>,
    graph: DiscoveryGraph,
    /// The discovery services whose silence has been logged.
    unanswered: HashSet<Address>,
    /// The subsystems that the mount should have. Each has an entry in `states`.
    plans: Vec<SubsystemPlan>,
    states: HashMap<Nqn, SubsystemState>,
    /// The indexes in `plans` of the subsystems whose attempts wait for room.
    due: VecDeque<usize>,
    /// How many attempts are under way.
    attempts: usize,
    reviewed_at: Instant,
    /// Subsystems that are still in use, though their NQN now stands for other data.
    replaced: Vec<Arc<MountedSubsystem>>,
    prefixes: Prefixes,
    last_index: u32,
    /// Discovery lists more than [`MAX_SUBSYSTEMS`].
    is_over_limit: bool,
    /// The subsystems are claimed, so none is attached or detached any more.
    is_frozen: bool,
}

impl Follower {
    /// Tries once to attach every subsystem that `locations` match, which decides whether the
    /// mount may go ahead.
    pub fn start(
        locations: &[Location],
        options: &Options,
        scope: Scope,
        inodes: Arc<InodeTable>,
        threads: Arc<Threads>,
    ) -> Result<Self, Error> {
        let (sender, receiver) = mpsc::channel();
        let mut follower = Self {
            locations: Vec::new(),
            options: options.clone(),
            scope,
            inodes,
            threads,
            sender,
            receiver,
            _watcher: None,
            graph: DiscoveryGraph::new(&[], false),
            unanswered: HashSet::new(),
            plans: Vec::new(),
            states: Default::default(),
            due: VecDeque::new(),
            attempts: 0,
            reviewed_at: Instant::now(),
            replaced: Vec::new(),
            prefixes: Default::default(),
            last_index: 0,
            is_over_limit: false,
            is_frozen: false,
        };
        follower.watch(frontend::resolve_names(locations, options)?)?;
        let deadline = Instant::now() + DISCOVERY_TIMEOUT;
        while !follower.graph.is_settled() && Instant::now() < deadline {
            if let Ok(Event::Discovery(graph)) = follower.receiver.recv_timeout(POLL_INTERVAL) {
                follower.graph = graph;
            }
        }
        follower.check_discovery()?;
        follower.replan();
        let mut untried = Vec::from_iter(follower.plans.iter().map(|plan| plan.nqn.clone()));
        loop {
            // Nothing is retried until everything has been tried once.
            follower.review(false);
            while untried.pop_if(|nqn| !follower.is_untried(nqn)).is_some() {}
            if untried.is_empty() {
                break;
            }
            follower.handle_events(Some(POLL_INTERVAL), false);
        }
        follower.check_subsystems()?;
        follower.failures().for_each(|(plan, error)| log_failure(&plan.nqn, error));
        follower.publish_failures();
        Ok(follower)
    }

    /// Starts discovery afresh from the addresses of `locations`.
    fn watch(&mut self, locations: Vec<Location>) -> Result<(), Error> {
        let roots = paths::roots(&locations, &self.options);
        let graphs = self.sender.clone();
        let on_change = move |graph| _ = graphs.send(Event::Discovery(graph));
        let start = || DiscoveryWatcher::start(&roots, &self.options, on_change);
        self._watcher = (!roots.is_empty()).then(start).transpose()?;
        (self.graph, self.locations) = (DiscoveryGraph::new(&roots, false), locations);
        Ok(())
    }

    /// Fails if there are locations without an NQN, and discovery answers at none of them.
    fn check_discovery(&self) -> Result<(), Error> {
        let roots = self.locations.iter().filter(|it| it.nqn().is_none()).map(Location::address);
        let failures: Option<Vec<_>> = roots.map(|root| self.graph.failure(root)).collect();
        failures.and_then(|all| all.first().copied().cloned()).map_or(Ok(()), Err)
    }

    /// Fails if a named subsystem or namespace is missing, if every attempt has failed, or if a
    /// location matches nothing and no silent discovery service could still offer a match.
    fn check_subsystems(&self) -> Result<(), Error> {
        let is_empty = self.inodes.subsystems().is_empty();
        if let Some((_, error)) = self.failures().find(|(plan, _)| is_empty || is_named(plan)) {
            return Err(error.clone());
        }
        for location in &self.locations {
            let plans = self.plans.iter().filter(|plan| plan.locations.contains(location));
            let matches = Vec::from_iter(plans.map(|plan| &self.states[&plan.nqn].mounted));
            let is_final = self.unanswered.is_empty() || is_empty && self.scope == Scope::Target;
            if matches.is_empty() && is_final {
                return Err(frontend::nothing_found(location.clone(), &self.options));
            }
            let Some(nsid) = location.nsid() else { continue };
            let lookups = matches.into_iter().flatten().map(|it| it.subsystem().namespace(nsid));
            lookups.reduce(Result::or).transpose()?;
        }
        Ok(())
    }

    /// Fixes the set of subsystems, so that only paths change. Fails unless all are attached.
    pub fn freeze(&mut self) -> Result<(), Error> {
        self.failures().next().map_or(Ok(()), |(_, error)| Err(error.clone()))?;
        self.is_frozen = true;
        self.states.retain(|_, state| state.mounted.is_some());
        self.replan();
        Ok(())
    }

    /// Follows the cluster until [`Event::Stop`].
    pub fn run(mut self) {
        loop {
            let must_poll = self.review(true);
            if !self.handle_events(must_poll.then_some(POLL_INTERVAL), true) {
                return;
            }
        }
    }

    /// Brings the subsystems in line with the plans, and returns whether to call again soon. While
    /// attempts wait for room, the end of one only starts the next, and costs no look at the rest.
    fn review(&mut self, is_mounted: bool) -> bool {
        let mut must_poll = true;
        if self.due.is_empty() || self.reviewed_at.elapsed() >= POLL_INTERVAL {
            must_poll = self.review_plans(is_mounted);
            if is_mounted {
                must_poll |= self.detach();
                self.publish_failures();
            }
            self.reviewed_at = Instant::now();
        }
        while self.attempts < MAX_CONCURRENT_ATTEMPTS
            && let Some(index) = self.due.pop_front()
        {
            self.start_attempt(index);
        }
        must_poll || !self.due.is_empty()
    }

    /// Whether a subsystem's first attempt is under way, or may be yet to come.
    fn is_untried(&self, nqn: &Nqn) -> bool {
        let state = &self.states[nqn];
        state.mounted.is_none()
            && state.failure.is_none()
            && (state.has_attempt_running || !self.due.is_empty())
    }

    fn failures(&self) -> impl Iterator<Item = (&SubsystemPlan, &Error)> {
        self.plans.iter().filter_map(|plan| Some((plan, self.states[&plan.nqn].failure.as_ref()?)))
    }

    fn publish_failures(&self) {
        let statuses = self.failures().map(|(plan, error)| {
            let addresses = plan.paths(&self.states[&plan.nqn].probes).into_iter();
            let paths = addresses.map(|address| frontend::failed_path(address, error)).collect();
            SubsystemStatus {
                nqn: plan.nqn.clone(),
                namespaces: Vec::new(),
                paths,
                counters: Vec::new(),
            }
        });
        *frontend::lock(&self.inodes.unattached) = statuses.collect();
    }

    /// Waits for an event, and handles all that are queued. Returns false on [`Event::Stop`].
    fn handle_events(&mut self, timeout: Option<Duration>, is_mounted: bool) -> bool {
        let first = self.receiver.recv_timeout(timeout.unwrap_or(Duration::MAX));
        let mut has_new_graph = false;
        for event in Vec::from_iter(first.into_iter().chain(self.receiver.try_iter())) {
            match event {
                // The watcher of the earlier locations may have had a last word.
                Event::Discovery(graph) if graph.roots() != self.graph.roots() => {}
                Event::Relocate(locations, done) => _ = done.send(self.relocate(locations)),
                Event::Discovery(graph) => (self.graph, has_new_graph) = (graph, true),
                Event::Attempted(attempt) => self.finish_attempt(attempt, is_mounted),
                Event::Stop => return false,
            }
        }
        if has_new_graph {
            self.replan();
        }
        true
    }

    /// Logs each discovery service that has stopped or started answering.
    fn log_unanswered(&mut self) {
        let mut silent = self.graph.cluster().unanswered;
        silent.retain(|(node, _)| !self.graph.has(node) || self.graph.failure(node).is_some());
        for (node, error) in silent.iter().filter(|it| !self.unanswered.contains(&it.0)) {
            tracing::warn!("no word from {node} on what it offers: {error}");
        }
        let silent = silent.into_iter().map(|(node, _)| node).collect();
        let before = mem::replace(&mut self.unanswered, silent);
        for node in before.difference(&self.unanswered).filter(|it| self.graph.has_answered(it)) {
            tracing::info!("{node} answers now");
        }
    }

    /// Works out from the discovery graph which subsystems the mount should have.
    fn replan(&mut self) {
        self.log_unanswered();
        self.due.clear();
        let is_exact = |location: &Location| paths::is_exact(location, &self.options);
        self.plans = frontend::plan(&self.graph, &self.locations, is_exact);
        let mut room = MAX_SUBSYSTEMS.saturating_sub(self.states.len());
        let was_over_limit = mem::take(&mut self.is_over_limit);
        self.plans.retain(|plan| match self.states.get(&plan.nqn) {
            Some(_) => true,
            None if self.is_frozen || self.scope == Scope::Target && plan.given.is_empty() => false,
            None if room > 0 || is_named(plan) => {
                room = room.saturating_sub(1);
                true
            }
            None => {
                self.is_over_limit = true;
                false
            }
        });
        if self.is_over_limit && !was_over_limit {
            tracing::warn!("a mount holds {MAX_SUBSYSTEMS} subsystems. Name the rest in another");
        }
        self.prefixes.assign(self.plans.iter().map(|plan| &plan.nqn));
        for plan in &self.plans {
            // Retry soon, since the change may have removed the cause of a failure.
            let retry_at = &mut self.states.entry(plan.nqn.clone()).or_default().retry_at;
            *retry_at = retry_at.map(|at| at.min(Instant::now() + POLL_INTERVAL));
        }
    }

    /// Finds the planned subsystems that need an attempt, and updates the paths of the rest. Returns
    /// whether to call again soon.
    fn review_plans(&mut self, may_retry: bool) -> bool {
        let mut must_poll = false;
        self.due.clear();
        for (index, plan) in self.plans.iter().enumerate() {
            let state = self.states.get_mut(&plan.nqn).expect("every plan has a state");
            if state.has_attempt_running {
                continue;
            }
            if let Some(mounted) = state.mounted.clone() {
                state.is_relisted |= mounted.set_visible(true);
                let current = mounted.subsystem().paths();
                state.is_relisted &=
                    !frontend::has_usable_path(&current) || mounted.nsids().is_empty();
                must_poll |= state.is_relisted;
                if state.is_relisted && current.iter().any(|it| it.state == PathState::Refused) {
                    mounted.set_visible(false);
                    self.replaced.push(mounted);
                    *state = SubsystemState::default();
                } else if !plan.needs_probes(&state.probes) {
                    if !paths::are_static(plan, &self.options) {
                        let (listed, is_settled) =
                            (plan.paths(&state.probes), self.graph.is_settled());
                        must_poll |= paths::update(&mounted, listed, is_settled, &self.inodes);
                    }
                    continue;
                }
            }
            if state.retry_at.is_some_and(|at| !may_retry || Instant::now() < at) {
                must_poll = true;
            } else {
                self.due.push_back(index);
            }
        }
        must_poll
    }

    /// Probes the subsystem with this index in `plans`, and attaches it if it is not attached.
    fn start_attempt(&mut self, index: usize) {
        let plan = &self.plans[index];
        let state = self.states.get_mut(&plan.nqn).expect("every plan has a state");
        if state.mounted.is_none() && state.index.is_none() {
            self.last_index += 1;
            state.index = Some(self.last_index);
        }
        let (prefix, sender) = (self.prefixes.of(&plan.nqn).to_owned(), self.sender.clone());
        let (nqn, plan, options) = (&plan.nqn, plan.clone(), self.options.clone());
        let (index, mut probes) = (state.index, state.probes.clone());
        let threads = self.threads.clone();
        let spawned = frontend::spawn("farblock-attach", move || {
            plan.probe(&mut probes, &options);
            let outcome = index.map(|index| {
                let subsystem = paths::connect(&plan, &probes, &options, &threads.admin)?;
                let nsids = plan.locations.iter().map(Location::nsid).collect();
                Ok(MountedSubsystem::new(threads.adopt(subsystem, &options)?, index, prefix, nsids))
            });
            _ = sender.send(Event::Attempted(Attempt { nqn: plan.nqn, probes, outcome }));
        });
        (state.has_attempt_running, self.attempts) = (true, self.attempts + 1);
        if let Err(error) = spawned {
            let (nqn, probes, outcome) = (nqn.clone(), state.probes.clone(), Some(Err(error)));
            _ = self.sender.send(Event::Attempted(Attempt { nqn, probes, outcome }));
        }
    }

    fn finish_attempt(&mut self, Attempt { nqn, probes, outcome }: Attempt, is_mounted: bool) {
        self.attempts -= 1;
        let Some(state) = self.states.get_mut(&nqn) else { return };
        (state.probes, state.has_attempt_running, state.retry_at) = (probes, false, None);
        match outcome {
            Some(Ok(mounted)) => {
                if is_mounted {
                    tracing::info!("attached {nqn}");
                }
                state.mounted = Some(self.inodes.attach(mounted));
                (state.index, state.failure) = (None, None);
            }
            Some(Err(error)) => {
                let before = state.failure.as_ref().map(Error::to_string);
                if is_mounted && before != Some(error.to_string()) {
                    log_failure(&nqn, &error);
                }
                state.backoff = (state.backoff * 2).clamp(2 * POLL_INTERVAL, MAX_BACKOFF);
                state.retry_at = Some(Instant::now() + state.backoff);
                if state.mounted.is_none() {
                    state.failure = Some(error);
                    state.probes.clear();
                }
            }
            None => {}
        }
    }

    /// Hides the subsystems that are no longer listed, and detaches each once it is not in use.
    /// Returns whether to call again soon.
    fn detach(&mut self) -> bool {
        self.replaced.retain(|mounted| !self.inodes.try_detach(mounted));
        let mut must_poll = !self.replaced.is_empty();
        // A discovery service that has yet to answer may list what another has dropped.
        if self.is_frozen || !self.graph.is_settled() {
            return must_poll;
        }
        let planned = HashSet::<_>::from_iter(self.plans.iter().map(|plan| &plan.nqn));
        let count_before = self.states.len();
        self.states.retain(|nqn, state| {
            if planned.contains(nqn) || state.has_attempt_running {
                return true;
            }
            let Some(mounted) = &state.mounted else { return false };
            let was_visible = mounted.set_visible(false);
            if self.inodes.try_detach(mounted) {
                tracing::info!("detached {nqn}, which is no longer offered");
                return false;
            }
            if was_visible {
                tracing::warn!(
                    "{nqn} is no longer offered. It stays connected until its files are closed \
                     and flushed"
                );
            }
            must_poll = true;
            true
        });
        if self.is_over_limit && self.states.len() < count_before {
            self.replan();
            must_poll = true;
        }
        must_poll
    }
}

/// Whether the user has given the subsystem's NQN.
fn is_named(plan: &SubsystemPlan) -> bool {
    plan.locations.iter().any(|location| location.nqn().is_some())
}

fn log_failure(nqn: &Nqn, error: &Error) {
    tracing::warn!("{nqn} is left out for now, and will be tried again: {error}");
}

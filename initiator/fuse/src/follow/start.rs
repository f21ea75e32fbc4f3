//! The first round of discovery and connections, which decides whether the mount may go ahead.

use std::collections::HashSet;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use farblock_core::frontend::{self, DISCOVERY_TIMEOUT, DiscoveryGraph, DiscoveryWatcher};
use farblock_core::{Error, Location, Options};

use super::{Event, Follower, POLL_INTERVAL, Scope, SubsystemState, is_named, log_failure, paths};
use crate::inodes::InodeTable;

impl Follower {
    /// Tries once to attach every subsystem that `locations` match.
    pub fn start(
        locations: &[Location],
        options: &Options,
        scope: Scope,
        inodes: Arc<InodeTable>,
    ) -> Result<Self, Error> {
        let discovered = locations.iter().filter(|location| !paths::is_exact(location, options));
        let roots = Vec::from_iter(discovered.map(|location| location.address().clone()));
        let (sender, receiver) = mpsc::channel();
        let graphs = sender.clone();
        let on_change = move |graph| _ = graphs.send(Event::Discovery(graph));
        let watcher =
            (!roots.is_empty()).then(|| DiscoveryWatcher::start(&roots, options, on_change));
        let mut follower = Self {
            locations: locations.into(),
            options: options.clone(),
            scope,
            inodes,
            sender,
            receiver,
            _watcher: watcher.transpose()?,
            graph: DiscoveryGraph::new(&roots, false),
            unanswered: HashSet::new(),
            plans: Vec::new(),
            states: Default::default(),
            replaced: Vec::new(),
            prefixes: Default::default(),
            last_index: 0,
            is_over_limit: false,
            is_frozen: false,
        };
        let deadline = Instant::now() + DISCOVERY_TIMEOUT;
        while !follower.graph.is_settled() && Instant::now() < deadline {
            if let Ok(Event::Discovery(graph)) = follower.receiver.recv_timeout(POLL_INTERVAL) {
                follower.graph = graph;
            }
        }
        follower.check_discovery()?;
        follower.replan();
        let first = HashSet::<_>::from_iter(follower.plans.iter().map(|plan| plan.nqn.clone()));
        loop {
            // Nothing is retried until everything has been tried once.
            follower.attach(false);
            let is_untried = |it: &SubsystemState| it.mounted.is_none() && it.failure.is_none();
            let due = follower.plans.iter().filter(|plan| first.contains(&plan.nqn));
            if !due.map(|plan| &follower.states[&plan.nqn]).any(is_untried) {
                break;
            }
            follower.handle_events(Some(POLL_INTERVAL), false);
        }
        follower.check_subsystems()?;
        follower.failures().for_each(|(plan, error)| log_failure(&plan.nqn, error));
        follower.publish_failures();
        Ok(follower)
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
}

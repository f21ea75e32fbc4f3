//! Reaching a mount's namespaces by other addresses, while it is in use.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, bail, ensure};
use farblock_core::Location;
use farblock_core::frontend::{self, PathChange};

use super::{Follower, paths};

impl Follower {
    /// Gives every subsystem the paths that `locations` lead to, or fails and changes nothing.
    pub(super) fn relocate(&mut self, locations: Vec<Location>) -> Result<()> {
        let locations = self.with_own_nqns(locations)?;
        let names = |all: &[Location]| {
            BTreeSet::from_iter(all.iter().map(|it| (it.nqn().cloned(), it.nsid())))
        };
        ensure!(
            names(&locations) == names(&self.locations),
            "only the addresses can change. Give the same NQNs and IDs as in {}",
            Vec::from_iter(self.locations.iter().map(ToString::to_string)).join(" ")
        );
        let (options, mounted) = (&self.options, self.inodes.subsystems());
        let roots = paths::roots(&locations, options);
        let graph = frontend::discover_graph(&roots, options)?;
        let plans = frontend::plan(&graph, &locations, |it| paths::is_exact(it, options));
        let plans = HashMap::<_, _>::from_iter(plans.iter().map(|plan| (&plan.nqn, plan)));
        let mut changes = Vec::new();
        for it in mounted.iter().filter(|it| it.is_visible()) {
            let (subsystem, nqn) = (it.subsystem(), it.subsystem().info().nqn);
            let Some(plan) = plans.get(&nqn) else {
                roots.iter().find_map(|root| graph.failure(root).cloned()).map_or(Ok(()), Err)?;
                bail!("{nqn} is not offered to this host there. See `farblock discover`");
            };
            changes.push(PathChange {
                subsystem,
                addresses: paths::find(plan, options, &self.threads.admin)?,
                nsids: it.nsids(),
            });
        }
        frontend::replace_paths(&changes)?;
        self.watch(locations)?;
        self.graph = graph;
        self.replan();
        Ok(())
    }

    /// Takes each short name for the NQN that the mount has, whatever the targets list now.
    fn with_own_nqns(&self, mut locations: Vec<Location>) -> Result<Vec<Location>> {
        let own = BTreeSet::from_iter(self.locations.iter().filter_map(Location::nqn));
        for location in &mut locations {
            let Some(name) = location.nqn().filter(|name| !own.contains(name)) else { continue };
            match frontend::named(name, Vec::from_iter(&own), |it| it.as_str())[..] {
                [] => {}
                [&nqn] => *location = location.with_nqn(nqn.clone()),
                ref several => bail!(
                    "{name} is short for more than one of the mount's NQNs. Give one of these:{}",
                    String::from_iter(several.iter().map(|nqn| format!("\n  {nqn}")))
                ),
            }
        }
        Ok(locations)
    }
}

//! From a discovery graph to the subsystems that some locations ask for, and the paths to each.

use std::collections::{HashMap, HashSet};

use super::graph::DiscoveryGraph;
use crate::types::{Address, DiscoveryEntry, EntryKind, Location, Nqn};

/// The most paths that discovery makes of one subsystem's addresses.
const MAX_PATHS: usize = 16;

/// One subsystem that is asked for.
#[derive(Clone, Debug)]
pub struct SubsystemPlan {
    /// Its name.
    pub nqn: Nqn,
    /// The locations that match it.
    pub locations: Vec<Location>,
    /// The user's addresses at which it is, or may be.
    pub given: Vec<Address>,
    /// Where the cluster lists it besides, the nearest first.
    pub listed: Vec<Address>,
    /// The given addresses whose logs list the subsystem only at other addresses, each with those.
    /// Such an address is either a proxy for them, as a relay or NAT is, or serves discovery alone.
    proxies: Vec<(Address, Vec<Address>)>,
}

/// For each address that has been probed, whether it leads to the subsystem.
pub type ProbeResults = HashMap<Address, bool>;

/// What `locations` match, in their order. One for which `is_exact` holds is a path and no more.
pub fn plan(
    graph: &DiscoveryGraph,
    locations: &[Location],
    is_exact: impl Fn(&Location) -> bool,
) -> Vec<SubsystemPlan> {
    let (mut all, mut indexes) = (Vec::<SubsystemPlan>::new(), HashMap::new());
    let mut aliases = Vec::new();
    for location in locations {
        let root = location.address();
        let log = graph.log(root).filter(|_| !is_exact(location));
        let mut offers = if log.is_some() { offers(graph, root) } else { Vec::new() };
        if let Some(nqn) = location.nqn() {
            let offer = offers.into_iter().find(|offer| offer.nqn == nqn);
            offers = vec![offer.unwrap_or(Offer { nqn, own: None, others: vec![] })];
        }
        for Offer { nqn, own, others } in offers {
            let index = *indexes.entry(nqn).or_insert_with(|| {
                let (locations, given, listed, proxies) = Default::default();
                all.push(SubsystemPlan { nqn: nqn.clone(), locations, given, listed, proxies });
                all.len() - 1
            });
            let subsystem = &mut all[index];
            subsystem.locations.push(location.clone());
            let is_given = location.nqn().is_some() || own.is_some();
            let own = Vec::from_iter(own.into_iter().flatten().cloned());
            if is_given && !subsystem.given.contains(root) {
                subsystem.given.push(root.clone());
                match log {
                    Some(log) if own.contains(&log.reached) => aliases.push((index, &log.reached)),
                    Some(_) => subsystem.proxies.push((root.clone(), own.clone())),
                    None => {}
                }
            }
            subsystem.listed.extend(own.into_iter().chain(others.into_iter().cloned()));
        }
    }
    for (index, alias) in aliases {
        all[index].listed.retain(|address| address != alias);
    }
    for SubsystemPlan { given, listed, .. } in &mut all {
        let mut seen = HashSet::<_>::from_iter(given.iter().cloned());
        listed.retain(|address| seen.insert(address.clone()));
    }
    all
}

/// Where a subsystem is listed: by a root, and by the nodes that the root leads to.
struct Offer<'a> {
    nqn: &'a Nqn,
    /// `None` if the root does not list it.
    own: Option<Vec<&'a Address>>,
    others: Vec<&'a Address>,
}

/// The root's transport is the user's choice. Only a further node that lists a subsystem on the
/// other transport alone is taken at its word.
fn offers<'a>(graph: &'a DiscoveryGraph, root: &'a Address) -> Vec<Offer<'a>> {
    let (mut offers, mut indexes) = (Vec::new(), HashMap::new());
    for node in graph.walk(std::slice::from_ref(root)).nodes {
        let Some(log) = graph.log(node) else { continue };
        let storage = log.of_kind(EntryKind::Storage).filter(|entry| !entry.nqn.is_discovery());
        let is_chosen = |entry: &DiscoveryEntry| entry.address.transport() == root.transport();
        let chosen =
            HashSet::<_>::from_iter(storage.clone().filter(|it| is_chosen(it)).map(|it| &it.nqn));
        let usable = storage.filter(|entry| {
            is_chosen(entry)
                || node != root && !chosen.contains(&entry.nqn) && graph.can_use(&entry.address)
        });
        // A subsystem that has no suitable listener keeps the others, whose refusal says why.
        let suits = |it: &DiscoveryEntry| graph.uses_tls.is_none_or(|tls| tls == it.requires_tls);
        let suited =
            HashSet::<_>::from_iter(usable.clone().filter(|it| suits(it)).map(|it| &it.nqn));
        let usable = usable.filter(|entry| suits(entry) || !suited.contains(&entry.nqn));
        for DiscoveryEntry { nqn, address, .. } in usable {
            let index = *indexes.entry(nqn).or_insert_with(|| {
                offers.push(Offer { nqn, own: None, others: vec![] });
                offers.len() - 1
            });
            let Offer { own, others, .. } = &mut offers[index];
            if node == root { own.get_or_insert_default() } else { others }.push(address);
        }
    }
    offers
}

impl SubsystemPlan {
    /// Whether addresses must be probed before the paths are known.
    pub fn needs_probes(&self, probes: &ProbeResults) -> bool {
        !self.unprobed_proxies(probes).is_empty() || !self.unprobed_surplus(probes).is_empty()
    }

    /// The listed addresses that have not been tried, if there are too many to use them all.
    pub(crate) fn unprobed_surplus(&self, probes: &ProbeResults) -> Vec<Address> {
        let is_surplus = self.given.len() + self.listed.len() > MAX_PATHS;
        self.listed.iter().filter(|it| is_surplus && !probes.contains_key(it)).cloned().collect()
    }

    pub(crate) fn unprobed_proxies(&self, probes: &ProbeResults) -> Vec<Address> {
        let proxies =
            self.proxies.iter().map(|(proxy, _)| proxy).filter(|_| !self.listed.is_empty());
        proxies.filter(|proxy| !probes.contains_key(proxy)).cloned().collect()
    }

    /// The given addresses, and then those listed, of which the unreachable come last. None goes
    /// round a proxy that works.
    pub fn paths(&self, probes: &ProbeResults) -> Vec<Address> {
        let (mut given, mut listed) = (self.given.clone(), self.listed.clone());
        for (proxy, behind) in self.proxies.iter().filter(|_| !self.listed.is_empty()) {
            match probes.get(proxy) {
                Some(false) => given.retain(|address| address != proxy),
                _ => listed.retain(|address| !behind.contains(address)),
            }
        }
        listed.sort_by_key(|address| probes.get(address) == Some(&false));
        listed.truncate(MAX_PATHS.saturating_sub(given.len()));
        [given, listed].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::super::graph::Log;
    use super::super::graph::tests::entry;
    use super::*;

    /// Each log is its node, where that was reached, and entries of `ADDRESS [NQN]`.
    fn paths(locations: &[&str], logs: &[(&str, &str, &[&str])], refuses: &[&str]) -> Vec<String> {
        let locations = Vec::from_iter(locations.iter().map(|it| it.parse::<Location>().unwrap()));
        let roots = Vec::from_iter(locations.iter().map(|it| it.address().clone()));
        let mut graph = DiscoveryGraph::new(&roots, true);
        graph.has_rdma = true;
        for (node, reached, lines) in logs {
            let entries = Vec::from_iter(lines.iter().map(|line| {
                let mut words = line.split(' ');
                entry(words.next().unwrap().parse().unwrap(), words.next())
            }));
            let log = Log { reached: reached.parse().unwrap(), entries };
            assert!(graph.record(&node.parse().unwrap(), Ok(log)), "{node} is not asked");
            graph.update_nodes();
        }
        let probes = refuses.iter().map(|it| (it.parse().unwrap(), false)).collect();
        Vec::from_iter(plan(&graph, &locations, |it| it.nqn().is_some()).iter().map(|subsystem| {
            let paths = subsystem.paths(&probes).into_iter().map(|path| format!(" {path}"));
            format!("{}{}", subsystem.nqn, String::from_iter(paths).replace(":4420", ""))
        }))
    }

    const A: &[&str] = &["tcp://a2 s", "tcp://a s", "rdma://a s", "tcp://b"];
    const B: &[&str] = &["rdma://b s", "tcp://b s", "rdma://b t", "tcp://a"];

    #[test]
    fn the_given_address_comes_first_and_chooses_the_transport() {
        let logs = [("tcp://name", "tcp://a", A), ("tcp://b", "tcp://b", B)];
        let found = paths(&["tcp://name"], &logs, &[]);
        assert_eq!(found, ["s tcp://name tcp://a2 tcp://b", "t rdma://b"]);
    }

    #[test]
    fn a_relay_is_not_gone_round_even_by_a_loop_but_a_bare_discovery_service_is() {
        let logs =
            [("tcp://r", "tcp://r", A), ("tcp://b", "tcp://b", B), ("tcp://a", "tcp://a", A)];
        assert_eq!(paths(&["tcp://r"], &logs, &[])[0], "s tcp://r tcp://b");
        assert_eq!(paths(&["tcp://r"], &logs, &["tcp://r"])[0], "s tcp://a2 tcp://a tcp://b");
    }

    #[test]
    fn named_paths_are_the_only_ones_and_keep_their_order() {
        let logs = [("tcp://a", "tcp://a", A), ("tcp://b", "tcp://b", B)];
        assert_eq!(paths(&["tcp://z/s", "tcp://a/s"], &logs, &[]), ["s tcp://z tcp://a"]);
    }

    #[test]
    fn a_subsystem_at_very_many_addresses_gets_the_nearest() {
        let lines = Vec::from_iter((0..99).map(|it| format!("tcp://n{it} s")));
        let lines = Vec::from_iter(lines.iter().map(String::as_str));
        let found = paths(&["tcp://n50"], &[("tcp://n50", "tcp://n50", &lines)], &[]);
        assert!(found[0].starts_with("s tcp://n50 tcp://n0 ") && found[0].ends_with(" tcp://n14"));
    }
}

//! From a chart to the subsystems that some locations ask for, and the paths to each.

use std::collections::{HashMap, HashSet};

use super::DiscoveryGraph;
use crate::polled::Subsystem;
use crate::{Address, DiscoveryEntry, EntryKind, Error, Location, Nqn, Options};

/// The most paths that discovery makes of one subsystem's addresses.
const MOST_PATHS: usize = 16;

/// One subsystem that is asked for.
#[derive(Clone, Debug)]
pub struct SubsystemPlan {
    /// Its name.
    pub nqn: Nqn,
    /// Those that lead to it.
    pub locations: Vec<Location>,
    /// The user's addresses at which it is, or may be.
    pub given: Vec<Address>,
    /// Where the cluster lists it besides, the nearest first.
    pub listed: Vec<Address>,
    /// The given addresses that do not list it at themselves, and where they do. Each is either a
    /// way to those addresses, as a relay or NAT is, or serves discovery alone.
    fronts: Vec<(Address, Vec<Address>)>,
}

/// For each front of a subsystem that has been tried, whether it leads there.
pub type ProbeResults = HashMap<Address, bool>;

/// What `locations` match, in their order. One for which `is_exact` holds is a path and no more.
pub fn plan(
    chart: &DiscoveryGraph,
    locations: &[Location],
    is_exact: impl Fn(&Location) -> bool,
) -> Vec<SubsystemPlan> {
    let (mut all, mut places) = (Vec::<SubsystemPlan>::new(), HashMap::new());
    let mut aliases = Vec::new();
    for location in locations {
        let root = location.address();
        let log = chart.log(root).filter(|_| !is_exact(location));
        let mut offers = if log.is_some() { offers(chart, root) } else { Vec::new() };
        if let Some(nqn) = location.nqn() {
            let offer = offers.into_iter().find(|offer| offer.nqn == nqn);
            offers = vec![offer.unwrap_or(Offer { nqn, own: None, others: vec![] })];
        }
        for Offer { nqn, own, others } in offers {
            let place = *places.entry(nqn).or_insert_with(|| {
                let (locations, given, listed, fronts) = Default::default();
                all.push(SubsystemPlan { nqn: nqn.clone(), locations, given, listed, fronts });
                all.len() - 1
            });
            let wanted = &mut all[place];
            wanted.locations.push(location.clone());
            let is_given = location.nqn().is_some() || own.is_some();
            let own = own.unwrap_or_default();
            if is_given && !wanted.given.contains(root) {
                wanted.given.push(root.clone());
                match log {
                    Some(log) if own.contains(&&log.reached) => aliases.push((place, &log.reached)),
                    Some(_) => {
                        wanted.fronts.push((root.clone(), own.iter().copied().cloned().collect()))
                    }
                    None => {}
                }
            }
            wanted.listed.extend(own.into_iter().chain(others).cloned());
        }
    }
    for (place, alias) in aliases {
        all[place].listed.retain(|address| address != alias);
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
fn offers<'a>(chart: &'a DiscoveryGraph, root: &'a Address) -> Vec<Offer<'a>> {
    let (mut offers, mut places) = (Vec::new(), HashMap::new());
    for node in chart.walk(std::slice::from_ref(root)).nodes {
        let Some(log) = chart.log(node) else { continue };
        let storage = log.of_kind(EntryKind::Storage).filter(|entry| !entry.nqn.is_discovery());
        let is_chosen = |entry: &DiscoveryEntry| entry.address.transport() == root.transport();
        let chosen =
            HashSet::<_>::from_iter(storage.clone().filter(|it| is_chosen(it)).map(|it| &it.nqn));
        let usable = storage.filter(|entry| {
            is_chosen(entry)
                || node != root && !chosen.contains(&entry.nqn) && chart.can_use(&entry.address)
        });
        for DiscoveryEntry { nqn, address, .. } in usable {
            let place = *places.entry(nqn).or_insert_with(|| {
                offers.push(Offer { nqn, own: None, others: vec![] });
                offers.len() - 1
            });
            let Offer { own, others, .. } = &mut offers[place];
            if node == root { own.get_or_insert_default() } else { others }.push(address);
        }
    }
    offers
}

impl SubsystemPlan {
    /// The fronts that must be tried before the paths are known.
    pub fn unprobed(&self, verdicts: &ProbeResults) -> Vec<Address> {
        let fronts = self.fronts.iter().map(|(front, _)| front).filter(|_| !self.listed.is_empty());
        fronts.filter(|front| !verdicts.contains_key(front)).cloned().collect()
    }

    /// Tries them. Only a refusal shows that one does not lead to the subsystem. This blocks.
    pub fn probe(&self, verdicts: &mut ProbeResults, options: &Options) {
        for front in self.unprobed(verdicts) {
            let refused = matches!(
                Subsystem::connect(std::slice::from_ref(&front), &self.nqn, options),
                Err(Error::UnknownSubsystem { .. } | Error::HostNotAllowed { .. })
            );
            verdicts.insert(front, !refused);
        }
    }

    /// The given addresses, and then those listed. None goes round a front that works.
    pub fn paths(&self, verdicts: &ProbeResults) -> Vec<Address> {
        let (mut given, mut listed) = (self.given.clone(), self.listed.clone());
        for (front, behind) in self.fronts.iter().filter(|_| !self.listed.is_empty()) {
            match verdicts.get(front) {
                Some(false) => given.retain(|address| address != front),
                _ => listed.retain(|address| !behind.contains(address)),
            }
        }
        listed.truncate(MOST_PATHS.saturating_sub(given.len()));
        [given, listed].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::super::Log;
    use super::super::chart::tests::entry;
    use super::*;

    /// Each log is its node, where that was reached, and entries of `ADDRESS [NQN]`.
    fn paths(locations: &[&str], logs: &[(&str, &str, &[&str])], refuses: &[&str]) -> Vec<String> {
        let locations = Vec::from_iter(locations.iter().map(|it| it.parse::<Location>().unwrap()));
        let roots = Vec::from_iter(locations.iter().map(|it| it.address().clone()));
        let mut chart = DiscoveryGraph::new(&roots, true);
        chart.has_rdma = true;
        for (node, reached, lines) in logs {
            let entries = Vec::from_iter(lines.iter().map(|line| {
                let mut words = line.split(' ');
                entry(words.next().unwrap().parse().unwrap(), words.next())
            }));
            let log = Log { reached: reached.parse().unwrap(), entries };
            assert!(chart.record(&node.parse().unwrap(), Ok(log)), "{node} is not asked");
            chart.redraw();
        }
        let verdicts = refuses.iter().map(|it| (it.parse().unwrap(), false)).collect();
        Vec::from_iter(plan(&chart, &locations, |it| it.nqn().is_some()).iter().map(|wanted| {
            let paths = wanted.paths(&verdicts).into_iter().map(|path| format!(" {path}"));
            format!("{}{}", wanted.nqn, String::from_iter(paths).replace(":4420", ""))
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

//! What each discovery service has said, and which others that leads to. No I/O happens here.
//!
//! A node is one address of a discovery service. A target with several addresses is several nodes,
//! since it may list other things at each. A node's last log stands until it gives another, so one
//! that stops answering takes nothing away, not even the nodes that only it refers to.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::types::{Address, DiscoveryEntry, EntryKind, Error, Result, Transport};

const MAX_NODES: usize = 1024;

/// The longest chain of referrals.
const MAX_HOPS: usize = 256;

/// The most entries in all logs together.
const MAX_ENTRIES: usize = 1 << 18;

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

/// One node's answer.
#[derive(Debug, PartialEq)]
pub(crate) struct Log {
    /// The node's address, with any name looked up.
    pub reached: Address,
    pub entries: Vec<DiscoveryEntry>,
}

impl Log {
    pub(super) fn of_kind(&self, kind: EntryKind) -> impl Iterator<Item = &DiscoveryEntry> + Clone {
        self.entries.iter().filter(move |entry| entry.kind == kind)
    }
}

#[derive(Clone, Default)]
struct Node {
    log: Option<Arc<Log>>,
    /// Why the last try failed, if it did.
    failure: Option<Error>,
}

/// The discovery services that referrals lead to from some roots, and what each has listed.
#[derive(Clone)]
pub struct DiscoveryGraph {
    /// The addresses that the user gave.
    roots: Vec<Address>,
    follows_referrals: bool,
    pub(crate) has_rdma: bool,
    /// Whether this host can use only listeners with TLS, or only those without. `None` for both.
    pub(super) uses_tls: Option<bool>,
    nodes: HashMap<Address, Node>,
}

/// Where referrals lead from some roots.
#[derive(Default)]
pub(super) struct Walk<'a> {
    /// The nearest come first.
    pub nodes: Vec<&'a Address>,
    /// Those on a transport that this machine lacks.
    skipped: Vec<&'a Address>,
    /// The first that lies beyond the bounds.
    beyond: Option<&'a Address>,
}

impl DiscoveryGraph {
    /// A graph in which no service has answered yet.
    pub fn new(roots: &[Address], follows_referrals: bool) -> Self {
        Self {
            roots: roots.into(),
            follows_referrals,
            has_rdma: roots.iter().any(|root| root.transport() == Transport::Rdma),
            uses_tls: None,
            nodes: roots.iter().map(|root| (root.clone(), Node::default())).collect(),
        }
    }

    /// The addresses from which it starts.
    pub fn roots(&self) -> &[Address] {
        &self.roots
    }

    pub(crate) fn is_root(&self, address: &Address) -> bool {
        self.roots.contains(address)
    }

    /// The nodes to ask.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = &Address> {
        self.nodes.keys()
    }

    /// Whether referrals lead to this service.
    pub fn has(&self, address: &Address) -> bool {
        self.nodes.contains_key(address)
    }

    /// Whether every node has been tried.
    pub fn is_settled(&self) -> bool {
        self.nodes.values().all(|node| node.log.is_some() || node.failure.is_some())
    }

    /// Whether this service has ever given its log.
    pub fn has_answered(&self, address: &Address) -> bool {
        self.log(address).is_some()
    }

    pub(crate) fn log(&self, address: &Address) -> Option<&Log> {
        self.nodes.get(address)?.log.as_deref()
    }

    /// Why the last try at this service failed, if it did.
    pub fn failure(&self, address: &Address) -> Option<&Error> {
        self.nodes.get(address)?.failure.as_ref()
    }

    pub(super) fn can_use(&self, address: &Address) -> bool {
        self.has_rdma || address.transport() != Transport::Rdma
    }

    /// Takes in how a try went. True if that is a change, after which
    /// [`DiscoveryGraph::update_nodes`] is due.
    pub(crate) fn record(&mut self, address: &Address, outcome: Result<Log>) -> bool {
        let others = self.nodes.iter().filter(|(other, _)| *other != address);
        let held: usize = others.filter_map(|(_, it)| Some(it.log.as_ref()?.entries.len())).sum();
        let Some(node) = self.nodes.get_mut(address) else { return false };
        match outcome {
            Ok(log) if held + log.entries.len() > MAX_ENTRIES => {
                let reason = format!("with its log the cluster has over {MAX_ENTRIES} entries");
                node.failure.replace(left_out(address, &reason)).is_none()
            }
            Ok(log) => {
                let is_new = node.failure.take().is_some() || node.log.as_deref() != Some(&log);
                node.log = Some(log.into());
                is_new
            }
            Err(error) => node.failure.replace(error).is_none(),
        }
    }

    /// Adds the nodes that referrals now lead to, and forgets those that none does.
    pub(crate) fn update_nodes(&mut self) {
        let reached = self.walk(&self.roots).nodes.into_iter();
        let node = |address: &Address| self.nodes.get(address).cloned().unwrap_or_default();
        self.nodes = reached.map(|address| (address.clone(), node(address))).collect();
    }

    pub(super) fn walk<'a>(&'a self, roots: &'a [Address]) -> Walk<'a> {
        // A root that was given by name is referred to by number.
        let names: HashMap<_, _> =
            self.roots.iter().filter_map(|root| Some((&self.log(root)?.reached, root))).collect();
        let (mut walk, mut seen) = (Walk::default(), HashSet::new());
        walk.nodes.extend(roots.iter().filter(|root| seen.insert(*root)));
        let mut hops = vec![0; walk.nodes.len()];
        let mut next = 0;
        while let Some(&node) = walk.nodes.get(next).filter(|_| self.follows_referrals) {
            for entry in self.log(node).into_iter().flat_map(|it| it.of_kind(EntryKind::Referral)) {
                let address = names.get(&entry.address).copied().unwrap_or(&entry.address);
                if !seen.insert(address) {
                } else if !self.can_use(address) {
                    walk.skipped.push(address);
                } else if walk.nodes.len() >= MAX_NODES || hops[next] >= MAX_HOPS {
                    walk.beyond.get_or_insert(address);
                } else {
                    walk.nodes.push(address);
                    hops.push(hops[next] + 1);
                }
            }
            next += 1;
        }
        walk
    }

    /// Everything that the services have listed.
    pub fn cluster(&self) -> Cluster {
        let Walk { nodes, skipped, beyond } = self.walk(&self.roots);
        let mut seen = HashSet::new();
        let entries = nodes.iter().filter_map(|node| self.log(node)).flat_map(|log| &log.entries);
        let failures = nodes.iter().filter_map(|&node| {
            let error = match (self.failure(node), self.log(node)) {
                (Some(error), _) => error.clone(),
                (None, None) => left_out(node, "time ran out before it had answered"),
                (None, Some(_)) => return None,
            };
            Some((node.clone(), error))
        });
        let bounds = format!("referrals end after {MAX_NODES} addresses, or {MAX_HOPS} in a row");
        let beyond = beyond.map(|node| (node.clone(), left_out(node, &bounds)));
        Cluster {
            entries: entries.filter(|entry| seen.insert(*entry)).cloned().collect(),
            unanswered: failures.chain(beyond).collect(),
            skipped: skipped.into_iter().cloned().collect(),
        }
    }
}

fn left_out(address: &Address, why: &str) -> Error {
    let reason = format!("{why}. Ask it directly, and check the cluster's referrals");
    Error::Unreachable { address: address.clone(), reason }
}

#[cfg(test)]
pub(super) mod tests {
    use std::collections::BTreeSet;

    use fastrand::Rng;

    use super::*;
    use crate::types::Nqn;

    fn address(node: usize) -> Address {
        let transport = if node % 7 == 6 { "rdma" } else { "tcp" };
        format!("{transport}://node{node}").parse().unwrap()
    }

    fn number(address: &Address) -> usize {
        address.host()["node".len()..].parse().unwrap()
    }

    pub fn entry(address: Address, nqn: Option<&str>) -> DiscoveryEntry {
        let kind = if nqn.is_some() { EntryKind::Storage } else { EntryKind::Referral };
        let nqn = nqn.map_or_else(Nqn::discovery, |nqn| nqn.parse().unwrap());
        DiscoveryEntry { address, nqn, kind, requires_tls: false }
    }

    /// Nodes 2n and 2n + 1 are aliases, which list the same subsystem at the same address.
    fn answer(node: usize, referrals: Option<Vec<usize>>) -> Result<Log, Error> {
        let referrals = referrals.ok_or(Error::Closed)?.into_iter();
        let mut entries = Vec::from_iter(referrals.map(|to| entry(address(to), None)));
        entries.push(entry(address(node & !1), Some(&format!("s{}", node / 2))));
        Ok(Log { reached: address(node), entries })
    }

    /// Has the nodes answer in a random order. Gives the graph, and who was asked.
    fn follow(
        rng: &mut Rng,
        has_rdma: bool,
        referrals: impl Fn(usize) -> Option<Vec<usize>>,
    ) -> (DiscoveryGraph, Vec<usize>) {
        let (mut graph, mut asked) = (DiscoveryGraph::new(&[address(0)], true), Vec::new());
        graph.has_rdma = has_rdma;
        while !graph.is_settled() {
            let due = graph.nodes().filter(|it| graph.log(it).is_none());
            let due = BTreeSet::from_iter(due.filter(|it| graph.failure(it).is_none()).map(number));
            let mut due = Vec::from_iter(due);
            rng.shuffle(&mut due);
            for &node in &due[..rng.usize(1..=due.len())] {
                assert!(graph.record(&address(node), answer(node, referrals(node))));
                asked.push(node);
            }
            graph.update_nodes();
        }
        (graph, asked)
    }

    #[test]
    fn any_graph_gives_what_can_be_reached_once_and_loses_nothing_as_nodes_die() {
        for seed in 0..300 {
            let mut rng = Rng::with_seed(seed);
            let (size, degree, has_rdma) = (rng.usize(1..60), rng.usize(1..6), rng.bool());
            let edges = Vec::from_iter((0..size).map(|node| {
                let referrals = (0..rng.usize(..=degree)).map(|_| rng.usize(..size)).collect();
                Some::<Vec<_>>(referrals).filter(|_| node == 0 || rng.usize(..5) > 0)
            }));
            let mut expected = BTreeSet::from([0]);
            for _ in 0..size {
                let next = expected.iter().flat_map(|&node| edges[node].iter().flatten().copied());
                expected.extend(Vec::from_iter(next.filter(|node| has_rdma || node % 7 != 6)));
            }
            let (alive, dead): (Vec<usize>, Vec<usize>) =
                expected.iter().partition(|&&node| edges[node].is_some());

            let (mut graph, mut asked) = follow(&mut rng, has_rdma, |node| edges[node].clone());
            asked.sort();
            assert_eq!(asked, Vec::from_iter(expected), "seed {seed}");
            let Cluster { entries, unanswered, skipped } = graph.cluster();
            let storage = entries.iter().filter(|entry| entry.kind == EntryKind::Storage);
            let mut found = Vec::from_iter(storage.map(|entry| number(&entry.address)));
            found.sort();
            let served = BTreeSet::from_iter(alive.iter().map(|node| node & !1));
            assert_eq!(found, Vec::from_iter(served), "seed {seed}");
            assert_eq!(HashSet::<_>::from_iter(&entries).len(), entries.len(), "seed {seed}");
            let unanswered = BTreeSet::from_iter(unanswered.iter().map(|it| number(&it.0)));
            assert_eq!(Vec::from_iter(unanswered), dead, "seed {seed}");
            assert!(skipped.iter().all(|it| !has_rdma && it.transport() == Transport::Rdma));

            for node in alive {
                graph.record(&address(node), Err(Error::Closed));
                graph.update_nodes();
            }
            assert_eq!(graph.cluster().entries, entries, "seed {seed}");
        }
    }

    #[test]
    fn a_loop_does_not_keep_itself_in_once_the_referral_to_it_is_gone() {
        let (mut graph, _) = follow(&mut Rng::with_seed(1), true, |node| Some(vec![node % 3 + 1]));
        assert_eq!(graph.nodes().count(), 4);
        assert!(!graph.record(&address(0), answer(0, Some(vec![1]))));
        assert!(graph.record(&address(0), answer(0, Some(vec![]))));
        graph.update_nodes();
        assert_eq!(Vec::from_iter(graph.nodes().map(number)), [0]);
    }

    #[test]
    fn referrals_without_end_stop_at_the_bounds_and_say_so() {
        let chain: fn(usize) -> _ = |node| Some(vec![node + 1]);
        let tree: fn(usize) -> _ = |node| Some(Vec::from_iter((1..=40).map(|it| 40 * node + it)));
        for (referrals, max) in [(chain, 257), (tree, 1024)] {
            let (graph, _) = follow(&mut Rng::with_seed(1), true, referrals);
            assert_eq!(graph.nodes().count(), max);
            let [(_, error)] = &graph.cluster().unanswered[..] else { panic!() };
            assert!(error.to_string().contains("referrals end after"), "{error}");
        }
    }

    #[test]
    fn a_log_that_would_make_too_many_entries_is_left_out() {
        let mut graph = DiscoveryGraph::new(&[address(0), address(1)], true);
        graph.record(&address(0), answer(0, Some(vec![])));
        let entries = vec![entry(address(1), Some("s")); MAX_ENTRIES];
        graph.record(&address(1), Ok(Log { reached: address(1), entries }));
        let Cluster { entries, unanswered, .. } = graph.cluster();
        assert_eq!((entries.len(), &unanswered[0].0), (1, &address(1)));
    }
}

//! From locations, which may leave parts out, to connected subsystems.

use std::collections::BTreeSet;
use std::slice;

use super::polled::{self, Subsystem};
use crate::discovery::{ProbeResults, SubsystemPlan, discover_graph, plan};
use crate::types::{Address, EntryKind, Error, Location, LocationError, Nqn, Options};

/// What the locations say about one subsystem.
struct Candidate {
    nqn: Nqn,
    /// The addresses that the user gave.
    given: Vec<Address>,
    /// Where discovery says that it is, in case the given addresses serve discovery alone.
    listed: Vec<Address>,
}

impl Candidate {
    fn connect(&self, options: &Options) -> Result<Subsystem, Error> {
        let has_others = self.listed.iter().any(|address| !self.given.contains(address));
        if options.all_paths || !has_others {
            return connect_in_cluster(&self.given, &self.nqn, options);
        }
        match Subsystem::connect(&self.given, &self.nqn, options) {
            Err(Error::UnknownSubsystem { .. } | Error::HostNotAllowed { .. }) => {
                Subsystem::connect(&self.listed, &self.nqn, options)
            }
            connected => connected,
        }
    }

    fn location(&self, nsid: Option<u32>) -> Location {
        Location::new(self.given[0].clone(), Some(self.nqn.clone()), nsid)
    }
}

/// Connects at the `given` addresses. The cluster is asked only if the options want all paths, or
/// if the subsystem is not there.
pub fn connect_in_cluster(
    given: &[Address],
    nqn: &Nqn,
    options: &Options,
) -> Result<Subsystem, Error> {
    if options.all_paths {
        return Subsystem::connect(&cluster_paths(given, nqn, options)?, nqn, options);
    }
    match Subsystem::connect(given, nqn, options) {
        Err(error @ Error::UnknownSubsystem { .. }) => match cluster_paths(given, nqn, options) {
            Ok(paths) if paths != given => Subsystem::connect(&paths, nqn, options),
            _ => Err(error),
        },
        connected => connected,
    }
}

impl SubsystemPlan {
    /// Connects to each possible proxy. Only a refusal shows that one is none. This blocks.
    pub fn probe(&self, probes: &mut ProbeResults, options: &Options) {
        for proxy in self.unprobed(probes) {
            let is_refused = matches!(
                Subsystem::connect(slice::from_ref(&proxy), &self.nqn, options),
                Err(Error::UnknownSubsystem { .. } | Error::HostNotAllowed { .. })
            );
            probes.insert(proxy, !is_refused);
        }
    }
}

/// Every path to a subsystem, in the cluster that `given` leads to.
fn cluster_paths(given: &[Address], nqn: &Nqn, options: &Options) -> Result<Vec<Address>, Error> {
    let location = |address: &Address| Location::new(address.clone(), Some(nqn.clone()), None);
    let wanted = find_in_cluster(&Vec::from_iter(given.iter().map(location)), options)?;
    Ok(Vec::from_iter(wanted.iter().flat_map(|wanted| {
        let mut probes = ProbeResults::new();
        wanted.probe(&mut probes, options);
        wanted.paths(&probes)
    })))
}

/// What `locations` match in their cluster. A node that does not answer gets a warning.
fn find_in_cluster(locations: &[Location], options: &Options) -> Result<Vec<SubsystemPlan>, Error> {
    let roots = Vec::from_iter(locations.iter().map(|location| location.address().clone()));
    let graph = discover_graph(&roots, options)?;
    for (node, error) in graph.cluster().unanswered.iter().filter(|it| !graph.is_root(&it.0)) {
        tracing::warn!("no word from {node} on what it offers: {error}");
    }
    Ok(plan(&graph, locations, |_| false))
}

/// Each subsystem that `location`'s own target lists, and where. Referrals are not followed: if
/// this host were merely not allowed there, a write would go to some other target's disk.
fn offered(location: &Location, options: &Options) -> Result<Vec<(Nqn, Address)>, Error> {
    let entries = polled::discover(location.address(), options)?;
    Ok(Vec::from_iter(
        (entries.iter().filter(|entry| entry.kind == EntryKind::Storage))
            // One transport never stands in for the other.
            .filter(|entry| entry.address.transport() == location.address().transport())
            .map(|entry| (entry.nqn.clone(), entry.address.clone())),
    ))
}

/// Adds the subsystems that `location` matches, asking discovery if it names none.
fn add_candidates(
    wanted: &mut Vec<Candidate>,
    location: &Location,
    options: &Options,
) -> Result<(), Error> {
    let address = location.address();
    let matches: Vec<_> = match location.nqn() {
        Some(nqn) => vec![(nqn.clone(), address.clone())],
        None => offered(location, options)?,
    };
    if matches.is_empty() {
        return Err(nothing_found(location.clone(), options));
    }
    for (nqn, listed) in matches {
        let index = wanted.iter().position(|known| known.nqn == nqn).unwrap_or_else(|| {
            wanted.push(Candidate { nqn, given: vec![], listed: vec![] });
            wanted.len() - 1
        });
        let subsystem = &mut wanted[index];
        add_once(&mut subsystem.given, address);
        add_once(&mut subsystem.listed, &listed);
    }
    Ok(())
}

fn add_once(addresses: &mut Vec<Address>, address: &Address) {
    if !addresses.contains(address) {
        addresses.push(address.clone());
    }
}

/// The error for a location that matches nothing.
pub fn nothing_found(location: Location, options: &Options) -> Error {
    match options.resolved_host() {
        Ok(host) => Error::NothingFound { location, host: host.nqn().clone() },
        Err(error) => error,
    }
}

fn no_location() -> Error {
    LocationError("no namespace was named. Give at least one ADDRESS/NQN/NSID".into()).into()
}

impl Subsystem {
    /// Connects to the one namespace that `paths` lead to, and gives its subsystem and its ID.
    ///
    /// A part that every location leaves out is looked up, and there must be only one choice.
    /// This blocks, for a bounded time.
    pub fn locate(paths: &[Location], options: &Options) -> Result<(Self, u32), Error> {
        let (mut wanted, mut failure) = (Vec::new(), None);
        let named = paths.iter().find_map(Location::nqn);
        for path in paths {
            let nqn = path.nqn().or(named).cloned();
            let path = Location::new(path.address().clone(), nqn, path.nsid());
            if let Err(error) = add_candidates(&mut wanted, &path, options) {
                failure.get_or_insert(error);
            }
        }
        let wanted = match &mut wanted[..] {
            [] => return Err(failure.unwrap_or_else(no_location)),
            [only] => only,
            several => {
                let choices = several.iter().map(|choice| choice.location(None)).collect();
                return Err(Error::Ambiguous { choices });
            }
        };
        // A path that is down now is still a path.
        wanted.given.clear();
        paths.iter().for_each(|path| add_once(&mut wanted.given, path.address()));

        let subsystem = wanted.connect(options)?;
        let mut ids: BTreeSet<_> = paths.iter().filter_map(Location::nsid).collect();
        if ids.is_empty() {
            ids.extend(subsystem.namespaces().iter().map(|namespace| namespace.id));
        }
        match Vec::from_iter(ids)[..] {
            [] => Err(nothing_found(wanted.location(None), options)),
            [id] => subsystem.namespace(id).map(|_| (subsystem, id)),
            ref several => {
                let choices = several.iter().map(|&id| wanted.location(Some(id))).collect();
                Err(Error::Ambiguous { choices })
            }
        }
    }
}

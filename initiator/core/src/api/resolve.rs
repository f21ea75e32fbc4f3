//! From locations, which may leave parts out, to connected subsystems.

use std::collections::BTreeSet;
use std::slice;

use super::names::{Offers, may_be_short, resolve_names};
use super::polled::admin_thread::AdminThread;
use super::polled::{self, Subsystem};
use crate::discovery::{ProbeResults, SubsystemPlan, discover_graph, plan};
use crate::types::{Address, EntryKind, Error, Location, LocationError, Nqn, Options, Result};

const PROBES_AT_ONCE: usize = 256;

/// Connects at the `given` addresses. The cluster is asked only if the options want all paths, or
/// if the subsystem is not there. The NQN is never taken for a short name.
pub fn connect_in_cluster(given: &[Address], nqn: &Nqn, options: &Options) -> Result<Subsystem> {
    in_cluster(given, nqn, options, |paths| Subsystem::connect_exactly(paths, nqn, options))
}

impl AdminThread {
    /// As [`connect_in_cluster`], on this thread.
    pub fn connect_in_cluster(
        &self,
        given: &[Address],
        nqn: &Nqn,
        options: &Options,
    ) -> Result<Subsystem> {
        in_cluster(given, nqn, options, |paths| self.connect(paths, nqn, options))
    }
}

fn in_cluster(
    given: &[Address],
    nqn: &Nqn,
    options: &Options,
    connect: impl Fn(&[Address]) -> Result<Subsystem>,
) -> Result<Subsystem> {
    if options.all_paths {
        return connect(&cluster_paths(given, nqn, options)?);
    }
    match connect(given) {
        Err(error @ Error::UnknownSubsystem { .. }) => match cluster_paths(given, nqn, options) {
            Ok(paths) if paths != given => connect(&paths),
            _ => Err(error),
        },
        connected => connected,
    }
}

/// As [`connect_in_cluster`], for a name that may be short.
fn connect_by_name(given: &[Address], name: &Nqn, options: &Options) -> Result<Subsystem> {
    let nqn = match Subsystem::connect_exactly(given, name, options) {
        Err(unknown @ Error::UnknownSubsystem { .. }) => {
            Offers::at(given, options)?.resolve(name, unknown)?
        }
        _ if options.all_paths => name.clone(),
        connected => return connected,
    };
    connect_in_cluster(given, &nqn, options)
}

impl SubsystemPlan {
    /// Connects to each possible proxy. Only a refusal shows that one is none. Of very many listed
    /// addresses, it finds some that work. This blocks.
    pub fn probe(&self, probes: &mut ProbeResults, options: &Options) {
        for proxy in self.unprobed_proxies(probes) {
            let outcome = Subsystem::connect_exactly(slice::from_ref(&proxy), &self.nqn, options);
            probes.insert(proxy, !outcome.is_err_and(|error| is_refusal(&error)));
        }
        let surplus = self.unprobed_surplus(probes);
        let connect = |some| Subsystem::connect_exactly(some, &self.nqn, options).ok();
        let paths = surplus.chunks(PROBES_AT_ONCE).find_map(connect).map(|it| it.paths());
        probes.extend(surplus.into_iter().map(|address| (address, false)));
        let working = paths.into_iter().flatten().filter(|it| it.controller_id.is_some());
        probes.extend(working.map(|path| (path.address, true)));
    }
}

fn is_refusal(error: &Error) -> bool {
    matches!(error, Error::UnknownSubsystem { .. } | Error::HostNotAllowed { .. })
}

/// Every path to a subsystem, in the cluster that `given` leads to.
fn cluster_paths(given: &[Address], nqn: &Nqn, options: &Options) -> Result<Vec<Address>> {
    let graph = discover_graph(given, options)?;
    for (node, error) in graph.cluster().unanswered.iter().filter(|it| !graph.is_root(&it.0)) {
        tracing::warn!("no word from {node} on what it offers: {error}");
    }
    let location = |address: &Address| Location::new(address.clone(), Some(nqn.clone()), None);
    let plans = plan(&graph, &Vec::from_iter(given.iter().map(location)), |_| false);
    Ok(Vec::from_iter(plans.iter().flat_map(|wanted| {
        let mut probes = ProbeResults::new();
        wanted.probe(&mut probes, options);
        wanted.paths(&probes)
    })))
}

/// Each subsystem that `location`'s own target lists, and where. Referrals are not followed: if
/// this host were merely not allowed there, a write would go to some other target's disk.
fn offered(location: &Location, options: &Options) -> Result<Vec<(Nqn, Address)>> {
    let mut entries = polled::discover(location.address(), options)?;
    // One transport never stands in for the other.
    let transport = location.address().transport();
    entries.retain(|it| it.kind == EntryKind::Storage && it.address.transport() == transport);
    if entries.is_empty() {
        return Err(nothing_found(location.clone(), options));
    }
    Ok(entries.into_iter().map(|entry| (entry.nqn, entry.address)).collect())
}

/// The one subsystem that `paths` match, and its addresses. If none names it, discovery is asked.
fn only_subsystem(paths: &[Location], options: &Options) -> Result<(Nqn, Vec<Address>)> {
    let (mut choices, mut listed, mut failure) = (Vec::<Location>::new(), Vec::new(), None);
    let named = paths.iter().find_map(Location::nqn);
    for path in paths {
        let matches = match path.nqn().or(named) {
            Some(nqn) => vec![(nqn.clone(), path.address().clone())],
            None => offered(path, options).unwrap_or_else(|error| {
                failure.get_or_insert(error);
                Vec::new()
            }),
        };
        for (nqn, address) in matches {
            add_once(&mut listed, &address);
            if choices.iter().all(|choice| choice.nqn() != Some(&nqn)) {
                choices.push(Location::new(path.address().clone(), Some(nqn), None));
            }
        }
    }
    if choices.len() > 1 {
        return Err(Error::Ambiguous { choices });
    }
    let nqn = choices.first().and_then(Location::nqn);
    Ok((nqn.ok_or_else(|| failure.unwrap_or_else(no_location))?.clone(), listed))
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
    pub fn locate(paths: &[Location], options: &Options) -> Result<(Self, u32)> {
        let names = BTreeSet::from_iter(paths.iter().filter_map(Location::nqn));
        let is_short = names.len() == 1 && names.iter().all(|name| may_be_short(name));
        // Different names may be one subsystem's.
        let paths = &if names.len() > 1 { resolve_names(paths, options)? } else { paths.into() };
        let (nqn, listed) = only_subsystem(paths, options)?;
        // A path that is down now is still a path.
        let mut given = Vec::new();
        paths.iter().for_each(|path| add_once(&mut given, path.address()));
        let subsystem = if is_short {
            connect_by_name(&given, &nqn, options)?
        } else if options.all_paths || listed.iter().all(|it| given.contains(it)) {
            connect_in_cluster(&given, &nqn, options)?
        } else {
            match Self::connect_exactly(&given, &nqn, options) {
                // The given addresses may serve discovery alone.
                Err(error) if is_refusal(&error) => {
                    let direct = options.clone().follow_referrals(false);
                    Self::connect_exactly(&cluster_paths(&given, &nqn, &direct)?, &nqn, options)?
                }
                connected => connected?,
            }
        };
        let nqn = subsystem.info().nqn;
        let location = |nsid| Location::new(given[0].clone(), Some(nqn.clone()), nsid);
        let mut ids: BTreeSet<_> = paths.iter().filter_map(Location::nsid).collect();
        if ids.is_empty() {
            ids.extend(subsystem.namespaces().iter().map(|namespace| namespace.id));
        }
        match Vec::from_iter(ids)[..] {
            [] => Err(nothing_found(location(None), options)),
            [id] => subsystem.namespace(id).map(|_| (subsystem, id)),
            ref several => {
                let choices = several.iter().map(|&id| location(Some(id))).collect();
                Err(Error::Ambiguous { choices })
            }
        }
    }
}

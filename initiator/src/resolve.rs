//! From locations, which may leave parts out, to connected subsystems.

use std::collections::BTreeSet;

use crate::polled::{self, Subsystem};
use crate::{Address, EntryKind, Error, Location, LocationError, Nqn, Options};

/// What the locations say about one subsystem.
struct Wanted {
    nqn: Nqn,
    /// The addresses that the user gave.
    given: Vec<Address>,
    /// Where discovery says that it is, in case the given addresses serve discovery alone.
    listed: Vec<Address>,
    /// The IDs that were named. `None` stands for all.
    ids: BTreeSet<Option<u32>>,
}

impl Wanted {
    fn connect(&self, options: &Options) -> Result<Subsystem, Error> {
        let has_others = self.listed.iter().any(|address| !self.given.contains(address));
        match Subsystem::connect(&self.given, &self.nqn, options) {
            Err(Error::UnknownSubsystem { .. } | Error::HostNotAllowed { .. }) if has_others => {
                Subsystem::connect(&self.listed, &self.nqn, options)
            }
            connected => connected,
        }
    }

    fn location(&self, nsid: Option<u32>) -> Location {
        Location::new(self.given[0].clone(), Some(self.nqn.clone()), nsid)
    }
}

/// Adds the subsystems that `location` matches, asking discovery if it names none.
fn gather(wanted: &mut Vec<Wanted>, location: &Location, options: &Options) -> Result<(), Error> {
    let address = location.address();
    let matches: Vec<_> = match location.nqn() {
        Some(nqn) => vec![(nqn.clone(), None)],
        None => polled::discover(address, options)?
            .into_iter()
            .filter(|entry| entry.kind == EntryKind::Storage)
            // One transport never stands in for the other.
            .filter(|entry| entry.address.transport() == address.transport())
            .map(|entry| (entry.nqn, Some(entry.address)))
            .collect(),
    };
    if matches.is_empty() {
        return Err(nothing_at(location.clone(), options));
    }
    for (nqn, listed) in matches {
        let index = wanted.iter().position(|known| known.nqn == nqn).unwrap_or_else(|| {
            wanted.push(Wanted { nqn, given: vec![], listed: vec![], ids: BTreeSet::new() });
            wanted.len() - 1
        });
        let subsystem = &mut wanted[index];
        add_once(&mut subsystem.given, address);
        add_once(&mut subsystem.listed, listed.as_ref().unwrap_or(address));
        subsystem.ids.insert(location.nsid());
    }
    Ok(())
}

fn add_once(addresses: &mut Vec<Address>, address: &Address) {
    if !addresses.contains(address) {
        addresses.push(address.clone());
    }
}

fn nothing_at(location: Location, options: &Options) -> Error {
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
            if let Err(error) = gather(&mut wanted, &path, options) {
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
            [] => Err(nothing_at(wanted.location(None), options)),
            [id] => subsystem.namespace(id).map(|_| (subsystem, id)),
            ref several => {
                let choices = several.iter().map(|&id| wanted.location(Some(id))).collect();
                Err(Error::Ambiguous { choices })
            }
        }
    }
}

/// A connected subsystem, and which of its namespaces were asked for.
#[cfg(feature = "cli")]
pub(crate) struct Selection {
    pub subsystem: Subsystem,
    ids: BTreeSet<Option<u32>>,
}

#[cfg(feature = "cli")]
impl Selection {
    /// Connects to everything that `locations` match. Each must match something.
    pub fn all(locations: &[Location], options: &Options) -> Result<Vec<Self>, Error> {
        let mut wanted = Vec::new();
        for location in locations {
            gather(&mut wanted, location, options)?;
        }
        let mut selections = Vec::new();
        for wanted in &wanted {
            selections.push(Self { subsystem: wanted.connect(options)?, ids: wanted.ids.clone() });
        }
        for location in locations {
            let Some(id) = location.nsid() else { continue };
            let lookups: Vec<_> = (wanted.iter().zip(&selections))
                .filter(|(wanted, _)| wanted.given.contains(location.address()))
                .filter(|(wanted, _)| location.nqn().is_none_or(|nqn| *nqn == wanted.nqn))
                .map(|(_, selection)| selection.subsystem.namespace(id))
                .collect();
            lookups.into_iter().reduce(Result::or).transpose()?;
        }
        Ok(selections)
    }

    pub fn includes(&self, id: u32) -> bool {
        self.ids.contains(&None) || self.ids.contains(&Some(id))
    }
}

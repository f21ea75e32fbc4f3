//! Connects a subsystem by its plan, and keeps its paths in line with discovery.

use farblock_core::frontend::{self, ProbeResults, SubsystemPlan};
use farblock_core::polled::Subsystem;
use farblock_core::{Address, Error, Location, Options, PathState};

use crate::inodes::InodeTable;
use crate::subsystem::MountedSubsystem;

/// Whether the location is one path to one subsystem, and so needs no discovery.
pub fn is_exact(location: &Location, options: &Options) -> bool {
    location.nqn().is_some() && !frontend::all_paths(options)
}

/// Whether the user has given all of the subsystem's paths.
pub fn are_static(plan: &SubsystemPlan, options: &Options) -> bool {
    plan.locations.iter().all(|location| is_exact(location, options))
}

pub fn connect(
    plan: &SubsystemPlan,
    probes: &ProbeResults,
    options: &Options,
) -> Result<Subsystem, Error> {
    let subsystem = match are_static(plan, options) {
        true => frontend::connect_in_cluster(&plan.given, &plan.nqn, options)?,
        false => Subsystem::connect(&plan.paths(probes), &plan.nqn, options)?,
    };
    frontend::set_paths(&subsystem, addresses_of(&subsystem));
    Ok(subsystem)
}

fn addresses_of(subsystem: &Subsystem) -> Vec<Address> {
    subsystem.paths().into_iter().map(|path| path.address).collect()
}

/// Moves a subsystem to the paths that `locations` name, unless discovery decides its paths. This
/// blocks.
pub fn replace(
    subsystem: &Subsystem,
    locations: &[Location],
    options: &Options,
) -> Result<(), Error> {
    let nqn = subsystem.info().nqn;
    let own = Vec::from_iter(locations.iter().filter(|it| it.nqn().is_none_or(|it| *it == nqn)));
    if own.is_empty() || !own.iter().all(|location| is_exact(location, options)) {
        return Ok(());
    }
    let given = Vec::from_iter(own.iter().map(|it| it.address().clone()));
    let found = addresses_of(&frontend::connect_in_cluster(&given, &nqn, options)?);
    frontend::replace_paths(subsystem, &found)
}

/// Gives a subsystem the `listed` paths, and returns whether to call again soon. An unlisted path
/// stays until discovery has settled. It also stays while it is connected and a file is in use,
/// since it may be carrying the I/O.
pub fn update(
    mounted: &MountedSubsystem,
    mut listed: Vec<Address>,
    is_settled: bool,
    inodes: &InodeTable,
) -> bool {
    let (current, listed_count) = (mounted.subsystem().paths(), listed.len());
    for path in &current {
        if !listed.contains(&path.address)
            && (!is_settled || path.state != PathState::Connecting && inodes.is_in_use(mounted))
        {
            listed.push(path.address.clone());
        }
    }
    let keeps_unlisted = listed.len() > listed_count;
    let differs =
        listed.len() != current.len() || current.iter().any(|it| !listed.contains(&it.address));
    if differs {
        frontend::set_paths(mounted.subsystem(), listed);
    }
    // The paths change on another thread, so a change is checked once more.
    keeps_unlisted || differs
}

//! Connects a subsystem by its plan, and keeps its paths in line with discovery.

use farblock_core::frontend::{self, AdminThread, ProbeResults, SubsystemPlan};
use farblock_core::polled::Subsystem;
use farblock_core::{Address, Error, Location, Options, PathState};

use crate::inodes::InodeTable;
use crate::subsystem::MountedSubsystem;

/// Whether the location is one path to one subsystem, and so needs no discovery.
pub fn is_exact(location: &Location, options: &Options) -> bool {
    location.nqn().is_some() && !frontend::all_paths(options)
}

/// The addresses at which discovery starts.
pub fn roots(locations: &[Location], options: &Options) -> Vec<Address> {
    locations.iter().filter(|it| !is_exact(it, options)).map(|it| it.address().clone()).collect()
}

/// Whether the user has given all of the subsystem's paths.
pub fn are_static(plan: &SubsystemPlan, options: &Options) -> bool {
    plan.locations.iter().all(|location| is_exact(location, options))
}

pub fn connect(
    plan: &SubsystemPlan,
    probes: &ProbeResults,
    options: &Options,
    admin: &AdminThread,
) -> Result<Subsystem, Error> {
    let subsystem = match are_static(plan, options) {
        true => admin.connect_in_cluster(&plan.given, &plan.nqn, options)?,
        false => admin.connect(&plan.paths(probes), &plan.nqn, options)?,
    };
    frontend::set_paths(&subsystem, frontend::addresses_of(&subsystem));
    Ok(subsystem)
}

/// The paths that [`connect`] would give it. This blocks.
pub fn find(
    plan: &SubsystemPlan,
    options: &Options,
    admin: &AdminThread,
) -> Result<Vec<Address>, Error> {
    let mut probes = ProbeResults::new();
    plan.probe(&mut probes, options);
    connect(plan, &probes, options, admin).map(|it| frontend::addresses_of(&it))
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

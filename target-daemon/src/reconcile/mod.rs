//! Making the target serve a configuration.
//!
//! Every change is a new configuration, and a start is a change from an empty one.
//!
//! | Step | Module |
//! |---|---|
//! | A call becomes a new configuration | `request`, `edits`, `host_edits` |
//! | It is compared with what is served, and checked | `plan`, `immutable`, `in_use`, `hosts`, `keys` |
//! | Drives are locked and identified, in a way that can be undone | `load` |
//! | The state and the configuration file are saved, and the target is told | `commit`, `start` |
//!
//! `role` promotes and demotes, which is never saved. `watch` makes the changes that nobody asks
//! for. One change is made at a time, and `status` never waits for one.

mod commit;
mod describe;
mod edits;
mod host_edits;
mod host_warnings;
mod hosts;
mod immutable;
mod in_use;
mod keys;
mod load;
mod options;
mod pair_access;
mod plan;
mod request;
mod resize;
mod role;
mod served;
mod start;
mod status;
#[cfg(test)]
mod tests;
mod unresolved;
mod watch;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use farblock_backend::drive::Refusal;
use farblock_nvme::Nqn;
use farblock_target_api::{Action, Change, Error, ErrorCode, Outcome, Status};
use farblock_target_core::{ControllerInfo, Target};

use self::served::Served;
pub use self::start::check;
pub(crate) use self::start::{Loaded, check_machine, inspect};
use crate::metrics;
use crate::server::Service;
use crate::state::{Folder, State};
use crate::volumes::Volumes;

/// A running target, with the configuration that it serves.
pub(crate) struct Reconciler {
    pub target: Arc<Target>,
    pub volumes: Arc<Volumes>,
    pub metrics: metrics::Socket,
    folder: Arc<Folder>,
    /// What the state folder held when the daemon dropped root, after which it cannot be read.
    cached_state: Option<State>,
    served: ArcSwap<Served>,
    /// The promoted subsystems. The lock is never held over I/O, since the status takes it.
    pair_access: Mutex<BTreeMap<Nqn, pair_access::Promoted>>,
    /// Held during each change, including those that `watch` makes.
    change_lock: Mutex<()>,
    reload_error: Mutex<Option<String>>,
}

impl Reconciler {
    pub fn served(&self) -> Arc<Served> {
        self.served.load_full()
    }
}

impl Service for Reconciler {
    fn status(&self) -> Status {
        self.report()
    }

    fn change(&self, change: &Change) -> Result<Outcome, Error> {
        if let Action::Volume(action) = &change.action {
            return self.volumes.change(action, change.flags);
        }
        let _guard = self.change_lock.lock();
        self.execute(change).map_err(|error| error_code(&error).with(format!("{error:#}")))
    }

    fn volumes(&self) -> Result<&Arc<Volumes>, Error> {
        Ok(&self.volumes)
    }
}

fn by_subsystem(controllers: &[ControllerInfo]) -> BTreeMap<&Nqn, Vec<&ControllerInfo>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    controllers.iter().for_each(|it| groups.entry(&it.subsystem).or_default().push(it));
    groups
}

/// The code of the [`Error`] that caused `error`, if one did.
fn error_code(error: &anyhow::Error) -> ErrorCode {
    use Refusal::{ActiveElsewhere, InUse, StillHeld, Twice};
    match (error.downcast_ref::<Error>(), error.downcast_ref()) {
        (Some(error), _) => error.code,
        (_, Some(InUse(_) | Twice(_) | StillHeld(_) | ActiveElsewhere { .. })) => {
            ErrorCode::DriveInUse
        }
        _ => ErrorCode::Conflict,
    }
}

/// Whether a change that failed with `error` has left everything as it was.
fn has_changed_nothing(error: &anyhow::Error) -> bool {
    error_code(error) != ErrorCode::Unfinished
}

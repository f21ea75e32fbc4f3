//! Large discards and Write Zeroes, which can keep a healthy drive busy for longer than a host
//! waits.
//!
//! A namespace runs one at a time, so that each one that starts also finishes. A command that gets
//! the lock too late for that fails with a path error, and its host sends it again.

use std::task::Waker;
use std::time::Duration;

use farblock_nvme::Status;

use super::channel::GateResult;
use super::coordination::Coordination;
use crate::commands::nvm::{NvmCommand, NvmStep};
use crate::namespace::range_lock::RangeLock;

/// How long after its arrival a large discard may still start, and a large Write Zeroes.
const DISCARD_START: Duration = Duration::from_secs(10);
const ZERO_START: Duration = Duration::from_secs(20);

/// After this long a discard skips the rest of its ranges, which the specification allows.
const DISCARD_END: Duration = Duration::from_secs(20);

/// Decides on a discard or Write Zeroes that arrived `age` ago. `None` if its next step may go on.
pub(super) fn check_gate(
    nvm: &mut NvmCommand,
    coordination: &mut Option<Box<Coordination>>,
    age: Duration,
    waker: &Waker,
) -> Option<GateResult> {
    let is_discard = matches!(nvm.step, NvmStep::Discard { .. });
    if is_discard && nvm.has_begun && age > DISCARD_END {
        tracing::warn!(
            "{} has not discarded all of a command's blocks in {} s, so the rest keep their space. \
             Let the host discard less at a time",
            nvm.namespace.export.label,
            DISCARD_END.as_secs()
        );
        nvm.end_discard();
        return Some(GateResult::Again);
    } else if nvm.has_begun || !nvm.is_bulk {
        return None;
    }
    let guard = &mut coordination.get_or_insert_default().bulk_guard;
    let guard =
        guard.get_or_insert_with(|| nvm.namespace.state.bulk_lock.enqueue(RangeLock::EVERYTHING));
    if !guard.is_granted(waker) {
        Some(GateResult::Wait)
    } else if age > if is_discard { DISCARD_START } else { ZERO_START } {
        Some(GateResult::Respond(Status::INTERNAL_PATH_ERROR.into()))
    } else {
        None
    }
}

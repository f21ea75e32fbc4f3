//! Large discards and zeroings, which can keep a healthy drive busy for longer than a host waits.
//!
//! A namespace works on one at a time, so that each one that starts also ends. One whose turn comes
//! too late for that is refused, and its host sends it again.

use std::task::Waker;
use std::time::Duration;

use farblock_nvme::Status;

use super::disk::{Coordination, Verdict};
use crate::commands::media::{Job, Step};
use crate::gate::Line;

/// How long after its arrival a large discard may start, and a large zeroing.
const DISCARD_START: Duration = Duration::from_secs(10);
const ZERO_START: Duration = Duration::from_secs(20);

/// After this long a discard leaves out the rest, which the standard allows.
const DISCARD_END: Duration = Duration::from_secs(20);

/// What becomes of a discard or zeroing that came `age` ago, unless its next step can go on.
pub(super) fn judge(
    job: &mut Job,
    coordination: &mut Option<Box<Coordination>>,
    age: Duration,
    waker: &Waker,
) -> Option<Verdict> {
    let is_discard = matches!(job.step, Step::Discard { .. });
    if is_discard && job.has_begun && age > DISCARD_END {
        tracing::warn!(
            "{} has not discarded all of a command's blocks in {} s, so the rest keep their space. \
             Let the host discard less at a time",
            job.namespace.export.label,
            DISCARD_END.as_secs()
        );
        job.end_discard();
        return Some(Verdict::Again);
    } else if job.has_begun || !job.is_large {
        return None;
    }
    let turn = &mut coordination.get_or_insert_default().sweep;
    let turn = turn.get_or_insert_with(|| job.namespace.gate.sweeps.join(Line::EVERYTHING));
    if !turn.has_come(waker) {
        Some(Verdict::Wait)
    } else if age > if is_discard { DISCARD_START } else { ZERO_START } {
        Some(Verdict::Answer(Status::INTERNAL_PATH_ERROR.into()))
    } else {
        None
    }
}

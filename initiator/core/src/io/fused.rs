//! Compare-and-write: one request that travels as a fused Compare and Write, and what their two
//! statuses mean.

use farblock_fabric::io::Io;
use farblock_fabric::{Buf, Purpose};
use farblock_nvme::nvm::{Control, IoOpcode};
use farblock_nvme::reservation::ReportHeader;
use farblock_nvme::{CommandFlags, Completion, Nsid, Status};

use super::Engine;
use super::queue::{Half, Token};
use super::request::{did_nothing, report_sqe};
use crate::types::Error;

#[derive(Debug, PartialEq)]
enum Outcome {
    Written,
    Miscompared,
    /// It wrote nothing, and may be sent again.
    Retryable(Status),
    Failed(Status),
    /// The Write succeeded, although the Compare failed with this status.
    Contradictory(Status),
    Unknown,
}

fn outcome(statuses: [Option<Status>; 2]) -> Outcome {
    let is_consequence = |status: Status| {
        matches!(status.kind(), Status::FUSED_PARTNER_FAILED | Status::FUSED_PARTNER_MISSING)
    };
    match statuses {
        [compare, Some(write)] if write.is_success() => match compare {
            Some(compare) if !compare.is_success() => Outcome::Contradictory(compare),
            _ => Outcome::Written,
        },
        [Some(compare), _] if compare.kind() == Status::COMPARE_FAILURE => Outcome::Miscompared,
        [_, Some(write)] if write.kind() == Status::RESERVATION_CONFLICT => Outcome::Failed(write),
        [_, Some(write)] if write.kind() == Status::AUTHENTICATION_REQUIRED => {
            Outcome::Retryable(write)
        }
        [Some(compare), Some(write)] => {
            let is_cause = !compare.is_success() && compare.kind() != Status::FUSED_PARTNER_FAILED;
            let status = if is_cause { compare } else { write };
            if did_nothing(status) && (did_nothing(write) || is_consequence(write)) {
                Outcome::Retryable(status)
            } else {
                Outcome::Failed(status)
            }
        }
        _ => Outcome::Unknown,
    }
}

impl<I: Io> Engine<I> {
    /// Sends both commands, with nothing between them. The queue has room for two.
    #[inline(never)]
    pub(super) fn send_fused(&mut self, index: usize, slot: usize) {
        let (queue, request) = (&mut self.queues.all[slot], &mut self.requests[index]);
        let mut compare = request.block_sqe(IoOpcode::COMPARE, Control::new());
        let mut write = request.sqe();
        compare.flags.set_fuse(CommandFlags::FIRST);
        write.flags.set_fuse(CommandFlags::SECOND);
        let pair = request.fused.as_mut().expect("it is a compare-and-write");
        pair.statuses = [None; 2];
        pair.in_flight = 2;
        request.sent_at = self.now;
        let deadline = self.now + self.command_timeout;
        let token = |half| Token::Fused(index, half);
        queue.submit(&mut self.io, token(Half::Compare), compare, request.buffer.take(), deadline);
        queue.submit(&mut self.io, token(Half::Write), write, pair.write_data.take(), deadline);
    }

    /// One of the two commands is back, with its CQE unless the queue has closed.
    #[inline(never)]
    pub(super) fn half_returned(
        &mut self,
        index: usize,
        half: Half,
        slot: usize,
        cqe: Option<Completion>,
        buffer: Option<Buf>,
    ) {
        let request = &mut self.requests[index];
        let nsid = request.nsid;
        let pair = request.fused.as_mut().expect("it is a compare-and-write");
        let status = cqe.map(|cqe| cqe.status());
        match half {
            Half::Compare => request.buffer = buffer,
            Half::Write => {
                pair.write_data = buffer;
                pair.result = cqe.map_or(0, |cqe| cqe.result.get());
            }
        }
        pair.statuses[half as usize] = status;
        pair.in_flight -= 1;
        if pair.in_flight > 0 {
            let is_conflict = status.is_some_and(|it| it.kind() == Status::RESERVATION_CONFLICT);
            if half == Half::Write && is_conflict {
                self.spdk_fused_workaround(slot, nsid);
            }
            return;
        }
        let result = pair.result;
        match outcome(pair.statuses) {
            Outcome::Written => self.request_succeeded(index, slot, result),
            Outcome::Miscompared => self.complete(index, Err(Error::Miscompare)),
            Outcome::Retryable(status) => self.request_failed(index, slot, status, true),
            Outcome::Failed(status) => self.request_failed(index, slot, status, false),
            Outcome::Contradictory(status) => {
                let what = format!(
                    "on {}, it carried out a fused Write to namespace {nsid} although its Compare \
                     had failed with {status}",
                    self.queues.all[slot]
                );
                self.complete(index, Err(Error::Protocol(what)));
            }
            Outcome::Unknown => self.request_abandoned(index, slot),
        }
    }

    /// Where a reservation allows the Compare and forbids the Write, SPDK completes the Compare
    /// only when another allowed command comes on that queue. A Reservation Report always is one.
    fn spdk_fused_workaround(&mut self, slot: usize, nsid: Nsid) {
        let (queue, bytes) = (&mut self.queues.all[slot], size_of::<ReportHeader>());
        if queue.connection.has_room()
            && let Some(buffer) = self.io.allocate(Purpose::Capsule, bytes)
        {
            let (sqe, deadline) = (report_sqe(nsid, bytes), self.now + self.command_timeout);
            queue.submit(&mut self.io, Token::Ignored, sqe, Some(buffer), deadline);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Outcome::*;
    use super::*;

    #[test]
    fn a_pair_is_sent_again_only_if_its_write_is_known_to_have_done_nothing() {
        let status = Status::from_bits;
        let table = [
            ([Some(0), Some(0)], Written),
            ([None, Some(0)], Written),
            ([Some(0x285), Some(0x009)], Miscompared),
            ([Some(0x285), None], Miscompared),
            ([Some(0x285), Some(0)], Contradictory(status(0x285))),
            ([Some(0x302), Some(0)], Contradictory(status(0x302))),
            ([Some(0x302), Some(0x009)], Retryable(status(0x302))),
            ([Some(0x302), Some(0x00a)], Retryable(status(0x302))),
            ([Some(0x009), Some(0x022)], Retryable(status(0x022))),
            ([Some(0x191), Some(0x191)], Retryable(status(0x191))),
            ([Some(0x191), Some(0x00a)], Retryable(status(0x191))),
            ([Some(0x00a), Some(0x191)], Retryable(status(0x191))),
            ([Some(0x191), None], Unknown),
            ([Some(0x302), Some(0x280)], Failed(status(0x302))),
            ([Some(0), Some(0x006)], Failed(status(0x006))),
            ([Some(0x009), Some(0x083)], Failed(status(0x083))),
            ([Some(0x009), Some(0x009)], Failed(status(0x009))),
            ([Some(0x00a), Some(0x083)], Failed(status(0x083))),
            ([None, Some(0x083)], Failed(status(0x083))),
            ([Some(0), None], Unknown),
            ([Some(0x006), None], Unknown),
            ([None, None], Unknown),
        ];
        for (statuses, expected) in table {
            assert_eq!(outcome(statuses.map(|it| it.map(status))), expected, "{statuses:x?}");
        }
    }
}

//! A compare-and-write: one piece that travels as two commands, and what their answers mean.

use farblock_fabric::io::Io;
use farblock_fabric::{Buf, Purpose};
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::reservation::{Report, ReportHeader};
use farblock_nvme::{Command, CommandFlags, Completion, Status};

use super::Engine;
use super::request::Kind;
use crate::Error;

/// Marks the token of a pair's Write.
pub(super) const SECOND: u64 = 1 << 62;

/// The token of a command that is sent only to shake a Compare loose.
pub(super) const NUDGE: u64 = u64::MAX - 1;

#[derive(Debug, Default)]
pub(super) struct Pair {
    pub durable: bool,
    /// What is written. The piece has what is compared.
    pub new_data: Option<Buf>,
    /// The Compare's and the Write's, where they have come.
    answers: [Option<Status>; 2],
    /// How many of the two are still with the link.
    away: u8,
    /// What the Write was answered with.
    result: u64,
}

impl Pair {
    pub(super) fn new(durable: bool) -> Self {
        Self { durable, ..Self::default() }
    }
}

/// Whether a command that ended so was turned away before it did anything.
pub(super) fn did_nothing(status: Status) -> bool {
    status.is_path_error()
        || matches!(
            status.kind(),
            Status::TRANSIENT_TRANSPORT_ERROR | Status::AUTHENTICATION_REQUIRED
        )
}

#[derive(Debug, PartialEq)]
enum Outcome {
    Written,
    Miscompared,
    /// It wrote nothing, and may be sent again.
    TurnedAway(Status),
    Failed(Status),
    /// The Write succeeded, and the Compare did not.
    Contradictory,
    Unknown,
}

fn outcome(answers: [Option<Status>; 2]) -> Outcome {
    let only_follows = |status: Status| {
        matches!(status.kind(), Status::FUSED_PARTNER_FAILED | Status::FUSED_PARTNER_MISSING)
    };
    match answers {
        [compare, Some(write)] if write.is_success() => match compare {
            Some(compare) if !compare.is_success() => Outcome::Contradictory,
            _ => Outcome::Written,
        },
        [Some(compare), _] if compare.kind() == Status::COMPARE_FAILURE => Outcome::Miscompared,
        [_, Some(write)] if write.kind() == Status::RESERVATION_CONFLICT => Outcome::Failed(write),
        [_, Some(write)] if write.kind() == Status::AUTHENTICATION_REQUIRED => {
            Outcome::TurnedAway(write)
        }
        [Some(compare), Some(write)] => {
            let is_cause = !compare.is_success() && compare.kind() != Status::FUSED_PARTNER_FAILED;
            let status = if is_cause { compare } else { write };
            match did_nothing(status) && (did_nothing(write) || only_follows(write)) {
                true => Outcome::TurnedAway(status),
                false => Outcome::Failed(status),
            }
        }
        _ => Outcome::Unknown,
    }
}

impl<I: Io> Engine<I> {
    /// Sends both halves, with nothing between them. The lane has room for two.
    pub(super) fn send_pair(&mut self, index: usize, owner: usize) {
        let (link, piece) = (&mut self.lanes.all[owner].link, &mut self.pieces[index]);
        let request = &mut self.requests[piece.request];
        let (mut compare, mut write) = (
            request.over_blocks(IoOpcode::COMPARE, piece, Default::default()),
            request.command(piece),
        );
        compare.flags.set_fuse(CommandFlags::FIRST);
        write.flags.set_fuse(CommandFlags::SECOND);
        let Kind::CompareAndWrite(pair) = &mut request.kind else { unreachable!("not a pair") };
        (pair.answers, pair.away, piece.sent_at) = ([None; 2], 2, self.now);
        let (token, deadline) = (index as u64, self.now + self.command_timeout);
        link.submit(&mut self.io, token, compare, piece.buffer.take(), deadline);
        link.submit(&mut self.io, token | SECOND, write, pair.new_data.take(), deadline);
    }

    /// Where a reservation allows the Compare and forbids the Write, SPDK answers the Compare only
    /// when another command that is allowed comes on that queue. A report always is.
    fn nudge(&mut self, index: usize, owner: usize) {
        let (link, bytes) = (&mut self.lanes.all[owner].link, size_of::<ReportHeader>());
        if link.has_room()
            && let Some(buffer) = self.io.allocate(Purpose::Capsule, bytes)
        {
            let nsid = self.requests[self.pieces[index].request].nsid;
            let report =
                Command::new(IoOpcode::RESERVATION_REPORT.0, nsid, Report::new(bytes as u32));
            link.submit(&mut self.io, NUDGE, report, Some(buffer), self.now + self.command_timeout);
        }
    }

    /// One half is back, with its answer unless the lane has closed.
    pub(super) fn half_returned(
        &mut self,
        token: u64,
        owner: usize,
        answer: Option<Completion>,
        buffer: Option<Buf>,
    ) {
        let (index, is_second) = ((token & !SECOND) as usize, token & SECOND != 0);
        let piece = &mut self.pieces[index];
        let Kind::CompareAndWrite(pair) = &mut self.requests[piece.request].kind else {
            unreachable!("not a pair")
        };
        *(if is_second { &mut pair.new_data } else { &mut piece.buffer }) = buffer;
        if let Some(write) = answer.filter(|_| is_second) {
            pair.result = write.result.get();
        }
        let (answer, result) = (answer.map(|it| it.status()), pair.result);
        pair.answers[usize::from(is_second)] = answer;
        pair.away -= 1;
        if pair.away > 0 {
            if is_second && answer.is_some_and(|it| it.kind() == Status::RESERVATION_CONFLICT) {
                self.nudge(index, owner);
            }
            return;
        }
        match outcome(pair.answers) {
            Outcome::Written => self.succeeded(index, owner, result),
            Outcome::Miscompared => self.settle(index, Err(Error::Miscompare)),
            Outcome::TurnedAway(status) => self.refused(index, owner, status, true),
            Outcome::Failed(status) => self.refused(index, owner, status, false),
            Outcome::Contradictory => {
                let what = "it carried out a write whose comparison had failed";
                self.settle(index, Err(Error::Protocol(what.into())));
            }
            Outcome::Unknown => self.abandoned(index, owner),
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
            ([Some(0x285), Some(0)], Contradictory),
            ([Some(0x302), Some(0)], Contradictory),
            ([Some(0x302), Some(0x009)], TurnedAway(status(0x302))),
            ([Some(0x302), Some(0x00a)], TurnedAway(status(0x302))),
            ([Some(0x009), Some(0x022)], TurnedAway(status(0x022))),
            ([Some(0x191), Some(0x191)], TurnedAway(status(0x191))),
            ([Some(0x191), Some(0x00a)], TurnedAway(status(0x191))),
            ([Some(0x00a), Some(0x191)], TurnedAway(status(0x191))),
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
        for (answers, expected) in table {
            assert_eq!(outcome(answers.map(|it| it.map(status))), expected, "{answers:x?}");
        }
    }
}

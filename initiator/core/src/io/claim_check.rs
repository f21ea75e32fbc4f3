//! Making sure that the host still has its claim, before a queue carries the namespace's I/O.
//!
//! Another host may have taken the namespace, written to it and released it while this one was
//! away. So a queue reads the reservations when it is new, after a path error, and after a
//! reservation notice. On `farblockd` it first sends Hold, which also stops a write that is in the
//! network when the claim is lost.

use farblock_fabric::io::Io;
use farblock_fabric::{Buf, Purpose};
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::{Command, Nsid, PAGE_BYTES, Status};
use zerocopy::little_endian::U32;

use super::Engine;
use super::operation::IoKind;
use super::queue::{CheckCommand, ClaimCheck, Token};
use super::request::{Request, report_sqe};
use crate::session::ControlMessage;
use crate::types::reservation::Report;
use crate::types::{Error, is_fenced_off};

/// Room for more registrants than any target takes.
const LONG_REPORT_BYTES: u64 = 128 << 10;

impl<I: Io> Engine<I> {
    /// Starts the checks that are due, and notes whether any that can be made is unfinished.
    pub(super) fn start_claim_checks(&mut self) {
        self.has_claim_checks = false;
        for (_, queue) in &mut self.queues.all {
            for (&nsid, claim) in &*self.claims {
                let notices = claim.notices();
                let is_served = queue.route.serves.contains_key(&nsid);
                let check = queue.claim_checks.entry(nsid).or_insert_with(|| ClaimCheck {
                    claim: claim.clone(),
                    notices: None,
                    unsent: Vec::new(),
                    in_flight: None,
                });
                if check.notices.replace(notices) != Some(notices) || !is_served {
                    check.restart(queue.route.association.has_extensions);
                }
                self.has_claim_checks |= is_served && check.is_unfinished();
            }
        }
    }

    /// Sends the next command of each check that can go on.
    pub(super) fn send_claim_checks(&mut self) {
        for (_, queue) in &mut self.queues.all {
            for &nsid in self.claims.keys() {
                let is_ready = queue.can_send() && queue.reaches(nsid, self.now).is_some();
                let Some(check) = queue.claim_checks.get_mut(&nsid) else { continue };
                if !is_ready || !check.is_unfinished() || check.in_flight.is_some() {
                    continue;
                }
                let long_bytes = queue.route.association.limits.mdts_bytes.min(LONG_REPORT_BYTES);
                let next = check.unsent.last().copied();
                let buffer = match next {
                    Some(CheckCommand::Report) => self.io.allocate(Purpose::Capsule, PAGE_BYTES),
                    Some(CheckCommand::LongReport) => {
                        self.io.allocate(Purpose::Transfer, long_bytes as usize)
                    }
                    _ => None,
                };
                let sqe = match &buffer {
                    Some(buffer) => report_sqe(nsid, buffer.len()),
                    None if next == Some(CheckCommand::Hold) => {
                        Command::new(IoOpcode::HOLD.0, nsid.0, [U32::ZERO; 6])
                    }
                    None => continue,
                };
                check.in_flight = check.unsent.pop();
                let deadline = self.now + self.command_timeout;
                queue.submit(&mut self.io, Token::ClaimCheck(nsid), sqe, buffer, deadline);
            }
        }
    }

    /// One command of a check has completed.
    #[inline(never)]
    pub(super) fn claim_checked(
        &mut self,
        slot: usize,
        nsid: Nsid,
        status: Status,
        data: Option<Buf>,
    ) {
        let queue = &mut self.queues.all[slot];
        let check = queue.claim_checks.get_mut(&nsid).expect("a check stays with its queue");
        self.next_tick = self.now;
        match (check.in_flight.take(), Report::decode(data.as_deref().unwrap_or_default())) {
            (Some(CheckCommand::Hold), _) if status.is_success() => {}
            (_, Ok(Some(report))) if status.is_success() => {
                if check.claim.mark_lost_unless_held(&report) {
                    self.session.notify();
                }
            }
            (Some(CheckCommand::Report), Ok(None)) if status.is_success() => {
                check.unsent.insert(0, CheckCommand::LongReport);
            }
            _ => {
                queue.avoid_for_namespace(nsid, self.now);
                self.session.send(ControlMessage::Rescan);
                if status.kind() == Status::AUTHENTICATION_REQUIRED {
                    self.authenticate(slot);
                }
            }
        }
    }

    /// How the claim was lost, if the request is for the blocks of a namespace that had one.
    #[inline]
    pub(super) fn lost_claim(&self, request: &Request) -> Option<&str> {
        if self.claims.is_empty()
            || matches!(request.kind, IoKind::Reserve { .. } | IoKind::ReportReservations)
        {
            return None;
        }
        self.claims.get(&request.nsid)?.loss()
    }

    /// The error for a request that the target has failed with `status`. A reservation never refuses
    /// its holder's I/O, so a conflict means that the claim is lost.
    pub(super) fn error_for(&self, index: usize, status: Status) -> Error {
        let request = &self.requests[index];
        let error = Error::from_io_status(status);
        if is_fenced_off(&error)
            && !matches!(request.kind, IoKind::Reserve { .. } | IoKind::Raw(_))
            && let Some(claim) = self.claims.get(&request.nsid)
            && claim.mark_lost("the target has refused its I/O")
        {
            self.session.notify();
        }
        self.lost_claim(request).map_or(error, |loss| Error::ClaimLost(loss.into()))
    }
}

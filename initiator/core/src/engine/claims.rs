//! Making sure that the host still has its claim, before a lane carries the namespace's I/O.
//!
//! Another host may have taken the namespace, written to it and let it go while this one was away.
//! So a lane reads the reservations when it is new, after its path could not reach the namespace,
//! and after a reservation notice. On `farblockd` it first sends Hold, which also stops a write that
//! is in the network when the claim is lost.

use std::sync::Arc;

use farblock_fabric::io::Io;
use farblock_fabric::{Buf, Purpose};
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::reservation as wire;
use farblock_nvme::{Command, PAGE_BYTES, Status};
use zerocopy::little_endian::U32;

use super::Engine;
use super::lanes::{Lane, Phase};
use super::request::{Kind, Request};
use crate::Error;
use crate::reservation::Report;

use crate::session::{ClaimState, Order};

/// Room for more registrants than any target takes.
const LONG_REPORT_BYTES: u64 = 128 << 10;

/// What one lane knows of one claim.
pub(super) struct Check {
    claim: Arc<ClaimState>,
    /// How many of the claim's notices it has followed.
    notices: u64,
    /// What it must still ask, in reverse order. The answer that is awaited is not among them.
    steps: Vec<Step>,
    awaited: Option<Step>,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Hold,
    Report,
    LongReport,
}

impl Check {
    fn is_open(&self) -> bool {
        (self.awaited.is_some() || !self.steps.is_empty()) && self.claim.loss().is_none()
    }

    fn restart(&mut self, is_farblock: bool) {
        self.steps = [Step::Report].into_iter().chain(is_farblock.then_some(Step::Hold)).collect();
    }
}

impl Lane {
    /// Whether the namespace's I/O must wait for a check.
    #[inline]
    pub(super) fn is_checking(&self, nsid: u32) -> bool {
        self.checks.get(&nsid).is_some_and(Check::is_open)
    }

    pub(super) fn check_again(&mut self, nsid: u32) {
        let is_farblock = self.route.association.is_farblock;
        self.checks.get_mut(&nsid).into_iter().for_each(|check| check.restart(is_farblock));
    }
}

impl<I: Io> Engine<I> {
    /// Starts the checks that are due. False if one that can be made is not over.
    pub(super) fn follow_claims(&mut self) -> bool {
        let mut is_settled = true;
        for (_, lane) in &mut self.lanes.all {
            for (&nsid, claim) in &*self.claims {
                let (notices, is_served) = (claim.notices(), lane.route.serves.contains_key(&nsid));
                let check = lane.checks.entry(nsid).or_insert_with(|| Check {
                    claim: claim.clone(),
                    notices: u64::MAX,
                    steps: Vec::new(),
                    awaited: None,
                });
                if std::mem::replace(&mut check.notices, notices) != notices || !is_served {
                    check.restart(lane.route.association.is_farblock);
                }
                is_settled &= !(is_served && check.is_open());
            }
        }
        self.has_checks = !is_settled;
        is_settled
    }

    /// Sends the next command of each check that can go on.
    pub(super) fn send_checks(&mut self) {
        for (_, lane) in &mut self.lanes.all {
            for &nsid in self.claims.keys() {
                let is_ready = lane.phase == Phase::Live
                    && lane.exchange.is_none()
                    && lane.link.has_room()
                    && lane.reaches(nsid, self.now).is_some();
                let Some(check) = lane.checks.get_mut(&nsid) else { continue };
                if !is_ready || !check.is_open() || check.awaited.is_some() {
                    continue;
                }
                let most = lane.route.association.limits.transfer.min(LONG_REPORT_BYTES) as usize;
                let buffer = match check.steps.last() {
                    Some(Step::Report) => self.io.allocate(Purpose::Capsule, PAGE_BYTES),
                    Some(Step::LongReport) => self.io.allocate(Purpose::Transfer, most),
                    _ => None,
                };
                let command = match &buffer {
                    Some(buffer) => {
                        let report = wire::Report::new(buffer.len() as u32);
                        Command::new(IoOpcode::RESERVATION_REPORT.0, nsid, report)
                    }
                    None if check.steps.last() == Some(&Step::Hold) => {
                        Command::new(IoOpcode::HOLD.0, nsid, [U32::ZERO; 6])
                    }
                    None => continue,
                };
                check.awaited = check.steps.pop();
                let (token, deadline) =
                    (super::CHECK | u64::from(nsid), self.now + self.command_timeout);
                lane.link.submit(&mut self.io, token, command, buffer, deadline);
            }
        }
    }

    pub(super) fn checked(&mut self, owner: usize, nsid: u32, status: Status, data: Option<Buf>) {
        let lane = &mut self.lanes.all[owner];
        let check = lane.checks.get_mut(&nsid).expect("a check stays with its lane");
        self.tick_at = self.now;
        match (check.awaited.take(), Report::decode(data.as_deref().unwrap_or_default())) {
            (Some(Step::Hold), _) if status.is_success() => {}
            (_, Ok(Some(report))) if status.is_success() => {
                if check.claim.judge(&report) {
                    self.session.stir();
                }
            }
            (Some(Step::Report), Ok(None)) if status.is_success() => {
                check.steps.insert(0, Step::LongReport);
            }
            _ => {
                lane.shun(nsid, self.now);
                self.session.order(Order::Rescan);
                if status.kind() == Status::AUTHENTICATION_REQUIRED {
                    self.authenticate(owner);
                }
            }
        }
    }

    /// Fails a request for the blocks of a namespace whose claim has been lost.
    #[inline]
    pub(super) fn has_claim(&self, request: &Request) -> Result<(), Error> {
        match self.claims.get(&request.nsid).and_then(|it| it.loss()) {
            Some(loss) if !matches!(request.kind, Kind::Reserve { .. } | Kind::Report) => {
                Err(Error::ClaimLost(loss.into()))
            }
            _ => Ok(()),
        }
    }

    /// What it means that the target has failed a piece with `status`. A reservation refuses no I/O
    /// of its holder.
    pub(super) fn failure(&self, index: usize, status: Status) -> Error {
        let (request, error) = (&self.requests[self.pieces[index].request], Error::of_io(status));
        if error.is_fenced_off()
            && !matches!(request.kind, Kind::Reserve { .. } | Kind::Raw(_))
            && let Some(claim) = self.claims.get(&request.nsid)
            && claim.lose("the target has refused its I/O")
        {
            self.session.stir();
        }
        self.has_claim(request).err().unwrap_or(error)
    }
}

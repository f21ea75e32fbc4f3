//! Taking a claim. Another host or a lost connection can get between any two commands, so each step
//! is chosen from a fresh report.
//!
//! A host registers and acquires under its default key. Only a reservation that is held gets a
//! claim's key, so processes that race to claim differ on nothing but the count in that.

use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::{Result, anyhow, bail, ensure};
use farblock_nvme::admin::{AdminOpcode, GetLogPage};
use farblock_nvme::log::LogId;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::vendor::OtherWriter;
use futures_lite::future::block_on;
use zerocopy::FromBytes;

use super::key::{ClaimKey, default_key, stable_part};
use super::{ClaimOptions, MAX_STEPS, Outcome, Reservation};
use crate::session::describe_holder;
use crate::types::reservation::{Action, Kind, Report};
use crate::types::{Command, Error, Status};

/// How long the target may take to drop the controllers that this host had before it rebooted.
const REBOOT_TIMEOUT: Duration = Duration::from_secs(15);

/// How long no other machine must have used a claim, before it counts as this machine's. That is
/// longer than the pauses of one that is reconnecting.
const QUIET_TIME: Duration = Duration::from_secs(5);

const EXCLUSIVE: [Kind; 2] = [Kind::WriteExclusive, Kind::ExclusiveAccess];

const HOST_ID_ADVICE: &str = "Give this machine an ID of its own: put the output of `uuidgen` in \
    /etc/nvme/hostid, or give it as --host-id";

impl Reservation {
    /// Gives the report that shows the claim as this host's, with this process among its users.
    pub(super) fn take(&self, options: ClaimOptions) -> Result<Report> {
        let host = self.namespace.host();
        ensure!(
            host.id() != [0; 16],
            "this host's ID is nil, which tells it from no other. {HOST_ID_ADVICE}"
        );
        let (fresh, _lock) = (ClaimKey::fresh(host)?, self.users.lock()?);
        let report = self.report()?;
        let was_registered = report.registrant(host.id()).is_some();
        let taken = self.converge(options, fresh, report);
        if taken.is_err() && !was_registered {
            // A registration alone may let a host in.
            _ = self.attempt(Action::Unregister { key: default_key(host) });
        }
        taken
    }

    fn converge(&self, options: ClaimOptions, fresh: ClaimKey, first: Report) -> Result<Report> {
        let (host, kind) = (self.namespace.host(), options.kind());
        // The key that counts this process, if a change with an unknown outcome has taken effect.
        let mut counting = None;
        let reports = iter::once(Ok(first)).chain(iter::repeat_with(|| self.report()));
        for report in reports.take(MAX_STEPS) {
            let report = report?;
            let Some(&this) = report.registrant(host.id()) else {
                self.check_free(&report, options)?;
                self.attempt(Action::Register { key: default_key(host) })?;
                continue;
            };
            let (key, own) = (this.key, ClaimKey::parse(this.key, host));
            if counting.take() == Some(key) {
                self.users.set_counted_by(stable_part(key, host))?;
            }
            ensure!(
                own.is_none_or(|it| it.nqn() == fresh.nqn()),
                "it is claimed under this host's ID and another NQN, as by a clone of this machine. \
                 {HOST_ID_ADVICE}. If that was this machine under an earlier name, run `farblock \
                 reservation unregister {}`",
                self.location
            );
            match (report.kind.filter(|_| this.holds), own) {
                // Its users have gone with the reservation.
                (None, Some(_)) => {
                    self.attempt(Action::Replace { key, new_key: default_key(host) })?;
                }
                (None, None) => {
                    self.check_free(&report, options)?;
                    self.acquire(&report, key, options)?;
                    self.users.set_counted_by(key)?;
                }
                (Some(held), _) if !EXCLUSIVE.contains(&held) => bail!(
                    "{}, which lets other hosts write too. Use --shared, or run `farblock \
                     reservation release {}`",
                    describe_holder(&report).unwrap_or_default(),
                    self.location
                ),
                (Some(held), Some(own)) if own.boot() != fresh.boot() => {
                    self.await_earlier_boot(key, held)?;
                    counting = self.count(key, fresh)?;
                }
                (Some(Kind::WriteExclusive), _) if options.is_exclusive => {
                    self.attempt(Action::Preempt { key, victim: key, kind })?;
                }
                (Some(_), None) if key == default_key(host) => counting = self.count(key, fresh)?,
                (Some(_), Some(own)) if !self.users.are_counted_by(stable_part(key, host)) => {
                    let users = own.users().checked_add(1);
                    let users = users.ok_or(anyhow!("255 users and containers have claimed it"))?;
                    counting = self.count(key, own.with_users(users))?;
                }
                (Some(_), _) => return Ok(report),
            }
        }
        bail!("its reservations keep changing, or the connection keeps breaking. Try again")
    }

    /// Changes to a key that counts this process. Gives that key if the outcome is unknown.
    fn count(&self, key: u64, new: ClaimKey) -> Result<Option<u64>> {
        let new_key = new.into_bits();
        let outcome = self.attempt(Action::Replace { key, new_key })?;
        if outcome == Outcome::Done {
            self.users.set_counted_by(stable_part(new_key, self.namespace.host()))?;
        }
        Ok((outcome == Outcome::Unknown).then_some(new_key))
    }

    /// Refuses a namespace that another host holds. `report` shows that this one does not.
    fn check_free(&self, report: &Report, options: ClaimOptions) -> Result<()> {
        match describe_holder(report) {
            Some(holder) if !options.takes_over => bail!(
                "{holder}. Disconnect it there. If that host is dead, add --take-over to `connect`, \
                 or run `farblock reservation preempt --abort {}`",
                self.location
            ),
            _ => Ok(()),
        }
    }

    fn acquire(&self, report: &Report, key: u64, options: ClaimOptions) -> Result<()> {
        let kind = options.kind();
        if let Some(holder) = report.registrants.iter().find(|it| it.holds) {
            self.attempt(Action::PreemptAndAbort { key, victim: holder.key, kind })?;
        } else if options.takes_over || !self.target_has_claim_command() {
            self.attempt(Action::Acquire { key, kind })?;
        } else if self.send_claim(key, kind)? == Outcome::Refused && !self.is_holder()? {
            bail!(
                "{} is connected, and has written to it. Disconnect it there. If both hosts are to \
                 write, as under a cluster file system, connect with --shared",
                self.other_writer().map_or("another host".into(), |it| format!("the host {it}"))
            );
        }
        Ok(())
    }

    /// A Claim is refused too if another process of this host has got there first.
    fn is_holder(&self) -> Result<bool, Error> {
        Ok(self.report()?.registrant(self.namespace.host().id()).is_some_and(|it| it.holds))
    }

    /// A claim from another boot is this machine's own, unless its holder is still at work.
    fn await_earlier_boot(&self, key: u64, kind: Kind) -> Result<()> {
        if !self.target_has_claim_command() {
            return Ok(());
        }
        let (start, mut quiet_since) = (Instant::now(), Instant::now());
        loop {
            match self.send_claim(key, kind)? {
                Outcome::Done if quiet_since.elapsed() >= QUIET_TIME => return Ok(()),
                Outcome::Done => {}
                // Another process of this boot may have taken it up.
                _ if self.report()?.registrants.iter().all(|it| it.key != key) => return Ok(()),
                _ => quiet_since = Instant::now(),
            }
            ensure!(
                quiet_since < start + REBOOT_TIMEOUT,
                "another machine with this host's NQN and ID has claimed it, as a clone would. \
                 {HOST_ID_ADVICE}. It needs its own /etc/nvme/hostnqn too"
            );
            thread::sleep(Duration::from_millis(250));
        }
    }

    fn target_has_claim_command(&self) -> bool {
        let routes = &self.session().snapshot().routes;
        routes.iter().any(|it| it.serves.contains_key(&self.nsid) && it.association.has_extensions)
    }

    /// Sends `farblockd` a Claim. It counts as refused only if another writer is in its way.
    fn send_claim(&self, key: u64, kind: Kind) -> Result<Outcome, Error> {
        let (mut command, keys) = Action::Acquire { key, kind }.encode(self.nsid, false);
        command.opcode = IoOpcode::CLAIM.0;
        match block_on(self.namespace.io_command(command, keys)) {
            Ok(_) => Ok(Outcome::Done),
            Err(Error::Status(status)) if status.kind() == Status::ACCESS_DENIED => {
                Ok(Outcome::Refused)
            }
            Err(Error::Status(status)) if status.is_path_error() => Ok(Outcome::Unknown),
            Err(Error::ReservationConflict | Error::Unreachable { .. }) => Ok(Outcome::Unknown),
            Err(error) => Err(error),
        }
    }

    fn other_writer(&self) -> Option<String> {
        let bytes = size_of::<OtherWriter>();
        let arguments = GetLogPage::new(LogId::OTHER_WRITER, 0, bytes as u32);
        let command = Command::new(AdminOpcode::GET_LOG_PAGE.0, self.nsid.0, arguments);
        let page = block_on(self.namespace.admin_command(command, vec![0; bytes])).ok()?.data;
        Some(OtherWriter::ref_from_bytes(&page).ok()?.host.to_string()).filter(|it| !it.is_empty())
    }
}

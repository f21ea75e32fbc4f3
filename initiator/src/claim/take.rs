//! Taking a claim. Another host or a lost connection can get between any two commands, so each step
//! is chosen from a fresh report.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail, ensure};
use farblock_nvme::admin::{AdminOpcode, GetLogPage};
use farblock_nvme::log::LogId;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::vendor::OtherWriter;
use futures_lite::future::block_on;
use zerocopy::FromBytes;

use super::key::{ClaimKey, default_key, lasting};
use super::{Reservation, STEPS, Terms};
use crate::reservation::{Action, Kind, Registrant, Report};
use crate::{Command, Error, Status};

/// How long the target may take to drop the controllers that this host had before it rebooted.
const REBOOT_PATIENCE: Duration = Duration::from_secs(15);

const OWN_ID: &str = "Give this machine an ID of its own: put the output of `uuidgen` in \
    /etc/nvme/hostid, or give it as --host-id";

impl Reservation {
    /// Gives the report that shows the claim as this host's, with this process among its users.
    pub(super) fn take(&self, terms: Terms) -> anyhow::Result<Report> {
        let host = self.namespace.host();
        ensure!(
            host.id() != [0; 16],
            "this host's ID is nil, which tells it from no other. {OWN_ID}"
        );
        let (fresh, _alone) = (ClaimKey::fresh(host)?, self.users.lock()?);
        let taken = self.converge(terms, fresh);
        if taken.is_err() {
            // A registration alone may let a host in. This removes none but the one made here.
            _ = self.attempt(Action::Unregister { key: fresh.into_bits() });
        }
        taken
    }

    fn converge(&self, terms: Terms, fresh: ClaimKey) -> anyhow::Result<Report> {
        let (host, kind) = (self.namespace.host(), terms.kind());
        // The key that counts this process, if the last change has taken effect.
        let mut counting = None;
        for _ in 0..STEPS {
            let report = self.report()?;
            let Some(&this) = report.registrant(host.id()) else {
                self.check_free(&report, terms)?;
                counting = self.rekey(Action::Register { key: fresh.into_bits() }, fresh)?;
                continue;
            };
            let (key, own) = (this.key, ClaimKey::parse(this.key, host));
            if counting.take() == Some(key) {
                self.users.set_counted_by(lasting(key, host))?;
            }
            ensure!(
                own.is_none_or(|it| it.has_nqn_of(fresh)),
                "it is claimed under this host's ID and another NQN, as by a clone of this machine. \
                 {OWN_ID}. If that was this machine under an earlier name, run `farblock \
                 reservation unregister {}`",
                self.location
            );
            let is_counted = self.users.are_counted_by(lasting(key, host));
            let replace =
                |new: ClaimKey| self.rekey(Action::Replace { key, new_key: new.into_bits() }, new);
            match own {
                // Its users have gone with their boot, or with the claim.
                Some(own) if !own.has_boot_of(fresh) => {
                    self.await_earlier_boot(&report, this)?;
                    counting = replace(fresh)?;
                }
                Some(own) if !this.holds && own != fresh && is_counted => {
                    counting = replace(fresh)?
                }
                None if key == default_key(host) => {
                    self.check_free(&report, terms)?;
                    counting = replace(fresh)?;
                }
                Some(own) if !is_counted => {
                    let users = own.users().checked_add(1);
                    let users = users.ok_or(anyhow!("255 users and containers have claimed it"))?;
                    counting = replace(own.with_users(users))?;
                }
                _ if !this.holds => {
                    self.check_free(&report, terms)?;
                    self.acquire(&report, key, terms)?;
                    self.users.set_counted_by(lasting(key, host))?;
                }
                _ => match report.kind {
                    Some(held) if held == kind || held == Kind::ExclusiveAccess => {
                        return Ok(report);
                    }
                    Some(Kind::WriteExclusive) => {
                        self.attempt(Action::Preempt { key, victim: key, kind })?;
                    }
                    _ => bail!(
                        "{}, which lets other hosts write too. Use --shared, or run `farblock \
                         reservation release {}`",
                        report.holder().unwrap_or_default(),
                        self.location
                    ),
                },
            }
        }
        bail!("its reservations keep changing, or the connection keeps breaking. Try again")
    }

    /// Gives the new key, unless the change has surely not happened.
    fn rekey(&self, action: Action, new: ClaimKey) -> Result<Option<u64>, Error> {
        Ok(self.attempt(action)?.then_some(new.into_bits()))
    }

    fn check_free(&self, report: &Report, terms: Terms) -> anyhow::Result<()> {
        let this = report.registrant(self.namespace.host().id());
        match report.holder() {
            Some(holder) if !terms.takes_over && this.is_none_or(|it| !it.holds) => bail!(
                "{holder}. Disconnect it there. If that host is dead, add --take-over to `connect`, \
                 or run `farblock reservation preempt --abort {}`",
                self.location
            ),
            _ => Ok(()),
        }
    }

    fn acquire(&self, report: &Report, key: u64, terms: Terms) -> anyhow::Result<()> {
        let kind = terms.kind();
        if let Some(holder) = report.registrants.iter().find(|it| it.holds) {
            self.attempt(Action::PreemptAndAbort { key, victim: holder.key, kind })?;
        } else if terms.takes_over || !self.namespace.session().is_farblock(self.nsid) {
            self.attempt(Action::Acquire { key, kind })?;
        } else if self.is_refused(key, kind)? {
            bail!(
                "{} is connected, and has written to it. Disconnect it there. If both hosts are to \
                 write, as under a cluster file system, connect with --shared",
                self.other_writer().map_or("another host".into(), |it| format!("the host {it}"))
            );
        }
        Ok(())
    }

    /// A claim from another boot is this machine's own, unless its holder is still at work.
    fn await_earlier_boot(&self, report: &Report, this: Registrant) -> anyhow::Result<()> {
        let can_ask = this.holds && self.namespace.session().is_farblock(self.nsid);
        let (Some(kind), limit) =
            (report.kind.filter(|_| can_ask), Instant::now() + REBOOT_PATIENCE)
        else {
            return Ok(());
        };
        while self.is_refused(this.key, kind)? {
            ensure!(
                Instant::now() < limit,
                "another machine with this host's NQN and ID has claimed it, as a clone would. \
                 {OWN_ID}. It needs its own /etc/nvme/hostnqn too"
            );
            thread::sleep(Duration::from_millis(500));
        }
        Ok(())
    }

    /// Sends `farblockd` a Claim. True if another writer is in its way.
    fn is_refused(&self, key: u64, kind: Kind) -> Result<bool, Error> {
        let (mut command, keys) = Action::Acquire { key, kind }.encode(self.nsid, false);
        command.opcode = IoOpcode::CLAIM.0;
        match block_on(self.namespace.io_command(command, keys)) {
            Err(Error::Status(status)) if status.kind() == Status::ACCESS_DENIED => Ok(true),
            Err(Error::Status(status)) if status.is_path_error() => Ok(false),
            Ok(_) | Err(Error::ReservationConflict | Error::Unreachable { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn other_writer(&self) -> Option<String> {
        let bytes = size_of::<OtherWriter>();
        let arguments = GetLogPage::new(LogId::OTHER_WRITER, 0, bytes as u32);
        let command = Command::new(AdminOpcode::GET_LOG_PAGE.0, self.nsid, arguments);
        let page = block_on(self.namespace.admin_command(command, vec![0; bytes])).ok()?.data;
        Some(OtherWriter::ref_from_bytes(&page).ok()?.host.to_string()).filter(|it| !it.is_empty())
    }
}

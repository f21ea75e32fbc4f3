//! A namespace kept for one host, for `--claim`. This module is not part of the library's API.
//!
//! A claim is an Exclusive Access reservation. That belongs to the host and not to a process, so it
//! outlasts connections and crashes, and a later process of the same host takes it up again.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, bail, ensure};

use crate::blocking::Namespace;
use crate::reservation::{Action, Kind, Notice, Report};
use crate::{Error, Host, Location, PathInfo, Uuid};

const KIND: Kind = Kind::ExclusiveAccess;

/// How often to look and act, when another host or a lost connection gets in between.
const TRIES: usize = 4;

/// The key of a host that has chosen none. It is never 0, which stands for no key.
pub fn default_key(host: &Host) -> u64 {
    Uuid::new_v5(&Uuid::NAMESPACE_OID, &host.id()).as_u64_pair().0
}

/// Who holds the reservation, as in "the host ID (key 0x1) holds it as exclusive-access".
pub fn holder(report: &Report) -> Option<String> {
    let (kind, holder) = (report.kind?, report.registrants.iter().find(|it| it.holds));
    Some(match holder {
        Some(holder) if !kind.is_held_by_all() => {
            let (id, key) = (Uuid::from_bytes(holder.host_id), holder.key);
            format!("the host {id} (key {key:#x}) holds it as {kind}")
        }
        _ => format!("its registrants hold it as {kind}"),
    })
}

/// Dropping it leaves the reservation in place.
pub(crate) struct Claim {
    namespace: Namespace,
    /// As a command would name it.
    location: String,
    /// Each of this user's processes that relies on the reservation has a shared lock on this.
    users: File,
}

impl Claim {
    /// Reserves the namespace, unless this host has already. `folder` is the runtime folder.
    pub(crate) fn take(namespace: Namespace, folder: &Path) -> anyhow::Result<Self> {
        let claim = Self::open(namespace, folder)?;
        let report = claim.acquire().with_context(|| format!("cannot claim {}", claim.location))?;
        if !report.persistent {
            let location = &claim.location;
            tracing::warn!("the target will forget the claim on {location} if it restarts");
        }
        Ok(claim)
    }

    /// Takes up the claim of a dead process, whose I/O must not go on if another host has had the
    /// namespace since.
    pub(crate) fn resume(namespace: Namespace, folder: &Path) -> anyhow::Result<Self> {
        let claim = Self::open(namespace, folder)?;
        let report = claim.namespace.reservations()?;
        ensure!(
            claim.is_held(&report),
            "this host has lost its claim on {}: {}",
            claim.location,
            holder(&report).unwrap_or("no host holds it".into())
        );
        Ok(claim)
    }

    fn open(namespace: Namespace, folder: &Path) -> anyhow::Result<Self> {
        let (nqn, info) = (namespace.subsystem().nqn, namespace.info()?);
        let name = format!("{:x?} {nqn} {} {:x?}", namespace.host().id(), info.id, info.nguid);
        let name = Uuid::new_v5(&Uuid::NAMESPACE_URL, name.as_bytes());
        let path = folder.join(format!("{name}.claim"));
        let users = File::create(&path).and_then(|file| file.lock_shared().map(|()| file));
        let users = users.with_context(|| format!("cannot lock {}", path.display()))?;
        let address = namespace.paths().swap_remove(0).address;
        let location = Location::new(address, Some(nqn), Some(info.id)).to_string();
        let named = location.clone();
        namespace.on_reservation_notice(move |notice| {
            if notice != Notice::Released {
                tracing::error!(
                    "another host has taken away the claim on {named}. Disconnect it here before \
                     that host lets go"
                );
            }
        });
        Ok(Self { namespace, location, users })
    }

    fn is_held(&self, report: &Report) -> bool {
        let this = report.registrant(self.namespace.host().id());
        report.kind == Some(KIND) && this.is_some_and(|this| this.holds)
    }

    fn acquire(&self) -> anyhow::Result<Report> {
        let (host, location) = (self.namespace.host(), &self.location);
        let mut registered_here = None;
        // A try takes two steps, and the last is followed by a look.
        for _ in 0..=2 * TRIES {
            let report = self.namespace.reservations()?;
            let action = match (holder(&report), report.registrant(host.id())) {
                _ if self.is_held(&report) => return Ok(report),
                (Some(holder), Some(this)) if this.holds => bail!(
                    "{holder}, and that is this host. Run `farblock reservation release {location}`"
                ),
                (Some(holder), _) => {
                    if let Some(key) = registered_here {
                        _ = self.namespace.reserve(Action::Unregister { key });
                    }
                    bail!(
                        "{holder}. Disconnect it there. If that host is dead, run `farblock \
                         reservation preempt --abort {location}`"
                    );
                }
                (None, Some(this)) => Action::Acquire { key: this.key, kind: KIND },
                (None, None) => {
                    Action::Register { key: *registered_here.insert(default_key(host)) }
                }
            };
            self.attempt(action)?;
        }
        bail!("its reservations keep changing, or the connection keeps breaking. Try again")
    }

    /// Fails only if another look at the reservations would not help.
    fn attempt(&self, action: Action) -> Result<(), Error> {
        match self.namespace.reserve(action) {
            Err(Error::ReservationConflict | Error::OutcomeUnknown) => Ok(()),
            outcome => outcome,
        }
    }

    /// Lets go, unless another process here still relies on the claim. False if that failed.
    pub(crate) fn release(&self) -> bool {
        if self.users.unlock().is_ok() && self.users.try_lock().is_err() {
            return true;
        }
        let released = self.let_go();
        _ = self.users.unlock();
        released.inspect_err(|error| tracing::warn!("{}: {error}", self.location)).unwrap_or(false)
    }

    fn let_go(&self) -> Result<bool, Error> {
        let host = self.namespace.host();
        for _ in 0..=TRIES {
            let report = self.namespace.reservations()?;
            match report.registrant(host.id()).filter(|_| self.is_held(&report)) {
                None => return Ok(true),
                Some(this) if this.key == default_key(host) => {
                    self.attempt(Action::Unregister { key: this.key })?;
                }
                // Somebody chose that key, so the registration is not the claim's to remove.
                Some(this) => self.attempt(Action::Release { key: this.key, kind: KIND })?,
            }
        }
        Ok(false)
    }

    pub(crate) fn paths(&self) -> Vec<PathInfo> {
        self.namespace.paths()
    }

    /// What to say if it could not be released.
    pub(crate) fn advice(&self) -> String {
        format!(
            "this host's claim could not be released. Once the target answers, run `farblock \
             reservation unregister {}`",
            self.location
        )
    }
}

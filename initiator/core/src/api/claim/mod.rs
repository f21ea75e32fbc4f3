//! A namespace that one host alone may write.
//!
//! A claim is a reservation. That belongs to the host and not to a process, so it outlasts
//! connections and crashes, and a later process of the same host takes it up again.

mod key;
mod take;
mod users;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use farblock_nvme::Nsid;
use futures_lite::future::block_on;

use self::key::{ClaimKey, stable_part};
pub use self::key::{default_key, is_claim_key};
use self::users::Users;
use super::namespace::Namespace;
use crate::session::{ClaimState, Session, describe_holder};
use crate::types::reservation::{Action, Kind, Report};
use crate::types::{Error, Location, PathInfo, Uuid};

/// How often to look and act, when another host or a lost connection gets in between.
const MAX_STEPS: usize = 64;

/// What kind of claim is wanted.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClaimOptions {
    /// Other hosts may not read either.
    pub is_exclusive: bool,
    /// Whoever has the namespace loses it.
    pub takes_over: bool,
}

impl ClaimOptions {
    fn kind(self) -> Kind {
        if self.is_exclusive { Kind::ExclusiveAccess } else { Kind::WriteExclusive }
    }
}

/// While it lasts, the namespace's connection does I/O only as the holder. Dropping it leaves the
/// reservation in place.
pub struct Claim {
    reservation: Reservation,
    /// The part of the host's key that lasts.
    key: u64,
    is_persistent: bool,
    state: Arc<ClaimState>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Done,
    Refused,
    /// The next report must tell.
    Unknown,
}

/// This host's reservation of one namespace, held or not.
struct Reservation {
    namespace: Namespace,
    nsid: Nsid,
    /// The namespace as a command line would name it.
    location: String,
    users: Users,
}

impl Claim {
    /// Keeps all other hosts out. `folder` is the runtime folder.
    pub fn take(namespace: Namespace, folder: &Path) -> Result<Self> {
        Self::take_on(ClaimOptions { is_exclusive: true, takes_over: false }, namespace, folder)
    }

    /// Reserves the namespace, unless this host has already.
    pub fn take_on(options: ClaimOptions, namespace: Namespace, folder: &Path) -> Result<Self> {
        let reservation = Reservation::open(namespace, folder)?;
        let location = &reservation.location;
        let report =
            reservation.take(options).with_context(|| format!("cannot claim {location}"))?;
        if !report.persistent && options.is_exclusive {
            tracing::warn!(
                "the target will forget the claim on {location} if it restarts, and its I/O then fails"
            );
        }
        Ok(Self::from_report(reservation, &report))
    }

    /// Takes up the claim of a dead process, whose I/O must not go on if another host has had the
    /// namespace since. An operator can vouch for it by acquiring the reservation.
    pub fn resume(key: u64, namespace: Namespace, folder: &Path) -> Result<Self> {
        let reservation = Reservation::open(namespace, folder)?;
        let (report, host) = (reservation.report()?, reservation.namespace.host());
        let this = report.registrant(host.id()).filter(|it| it.holds);
        ensure!(
            this.is_some_and(|it| stable_part(it.key, host) == key || !is_claim_key(it.key, host)),
            "this host has lost its claim on {}: {}",
            reservation.location,
            describe_holder(&report).unwrap_or("no host holds it".into())
        );
        let report = reservation.take(ClaimOptions::default())?;
        Ok(Self::from_report(reservation, &report))
    }

    /// `report` shows that this host holds the reservation.
    fn from_report(reservation: Reservation, report: &Report) -> Self {
        let host = reservation.namespace.host().clone();
        let key = report.registrant(host.id()).map_or(0, |this| stable_part(this.key, &host));
        let state = ClaimState::new(reservation.location.clone(), host.id(), move |it| {
            stable_part(it, &host) == key
        });
        let state = reservation.session().claim(reservation.nsid.0, state);
        Self { reservation, key, is_persistent: report.persistent, state }
    }

    /// The key that [`Claim::resume`] needs.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// Whether the claim outlasts a restart of the target.
    pub fn is_persistent(&self) -> bool {
        self.is_persistent
    }

    /// Whether another host has broken the claim.
    pub fn is_lost(&self) -> bool {
        self.state.loss().is_some()
    }

    /// Releases the claim, unless another process of this host still relies on it. False if that
    /// has failed, or the claim was lost.
    pub fn release(&self) -> bool {
        let released =
            self.reservation.users.leave(|| self.release_reservation()).unwrap_or(Ok(true));
        let location = &self.reservation.location;
        released.inspect_err(|error| tracing::warn!("{location}: {error}")).unwrap_or(false)
            && !self.is_lost()
    }

    fn release_reservation(&self) -> Result<bool> {
        let Reservation { namespace, users, location, .. } = &self.reservation;
        // The key that a change with an unknown outcome was meant to replace.
        let mut left = None;
        for _ in 0..MAX_STEPS {
            if self.is_lost() {
                break;
            }
            let report = self.reservation.report()?;
            let this = report.registrant(namespace.host().id()).filter(|it| it.holds);
            if left.is_some_and(|left| this.is_none_or(|it| it.key != left)) {
                users.set_counted_by(0)?;
                return Ok(true);
            }
            let (Some(this), Some(kind)) =
                (this.filter(|_| self.state.is_held(&report)), report.kind)
            else {
                self.state.mark_lost_unless_held(&report);
                break;
            };
            let key = this.key;
            let action = match ClaimKey::parse(key, namespace.host()) {
                Some(own) if own.users() > 1 => {
                    tracing::info!("the claim on {location} stays for another user or container");
                    Action::Replace { key, new_key: own.with_users(own.users() - 1).into_bits() }
                }
                Some(_) => Action::Unregister { key },
                // Somebody chose that key, so the registration is not the claim's to remove.
                None if users.are_counted_by(key) => Action::Release { key, kind },
                None => return Ok(true),
            };
            left = match self.reservation.attempt(action)? {
                Outcome::Done => return Ok(users.set_counted_by(0).map(|()| true)?),
                outcome => (outcome == Outcome::Unknown).then_some(key),
            };
        }
        Ok(false)
    }

    /// The paths to the namespace.
    pub fn paths(&self) -> Vec<PathInfo> {
        self.reservation.namespace.paths()
    }

    /// What to tell the user if [`Claim::release`] has failed.
    pub fn advice(&self) -> String {
        match self.state.loss() {
            Some(loss) => format!("{loss}. What was not yet written by then is lost"),
            None => format!(
                "this host's claim could not be released. Once the target answers, run `farblock \
                 reservation unregister {}`",
                self.reservation.location
            ),
        }
    }
}

impl Reservation {
    fn open(namespace: Namespace, folder: &Path) -> Result<Self> {
        let (nqn, info) = (namespace.subsystem().nqn, namespace.info()?);
        let name = format!("{:x?} {nqn} {} {:x?}", namespace.host().id(), info.id, info.nguid);
        let name = Uuid::new_v5(&Uuid::NAMESPACE_URL, name.as_bytes());
        let users = Users::join(folder, &name.to_string())?;
        let address = namespace.paths().swap_remove(0).address;
        let location = Location::new(address, Some(nqn), Some(info.id)).to_string();
        Ok(Self { namespace, nsid: Nsid(info.id), location, users })
    }

    fn session(&self) -> &Arc<Session> {
        self.namespace.workers.subsystem().session()
    }

    fn report(&self) -> Result<Report, Error> {
        block_on(self.namespace.reservations())
    }

    /// Tries one change. An error means that reading the report again would not help.
    fn attempt(&self, action: Action) -> Result<Outcome, Error> {
        match block_on(self.namespace.reserve(action)) {
            Ok(()) => Ok(Outcome::Done),
            Err(Error::ReservationConflict) => Ok(Outcome::Refused),
            Err(Error::OutcomeUnknown) => Ok(Outcome::Unknown),
            Err(error) => Err(error),
        }
    }
}

//! The registrants and the reservation of a namespace, and how each command changes them. This is
//! plain data, which any thread may use.

pub(crate) mod store;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use farblock_nvme::Status;
use farblock_nvme::reservation::{NotificationKind, ReservationType};

use crate::ids::HostId;

pub(crate) const MAX_REGISTRANTS: usize = 1024;

/// The status for a registrant beyond the limit. The specification has none for that.
pub(crate) const NO_ROOM: Status = Status::INTERNAL_ERROR;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reservations {
    pub generation: u32,
    /// The PTPL state: the reservations survive a restart.
    pub persistent: bool,
    pub keys: BTreeMap<HostId, u64>,
    /// The type (RTYPE) and the holder. For an all-registrants type, any one of the registrants.
    pub held: Option<(ReservationType, HostId)>,
}

/// What a host asks for. `key` is its current key (CRKEY), or `None` if that is to be ignored
/// (IEKEY).
#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Register {
        new: u64,
    },
    /// The new key 0 unregisters.
    Replace {
        key: Option<u64>,
        new: u64,
    },
    Acquire {
        key: u64,
        kind: ReservationType,
    },
    Preempt {
        key: u64,
        kind: ReservationType,
        victim: u64,
        abort: bool,
    },
    Release {
        key: u64,
        kind: ReservationType,
    },
    Clear {
        key: u64,
    },
    /// Only the PTPL state is to change.
    Nothing,
}

/// What a change means for other hosts.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Effects {
    pub notified: Vec<(HostId, NotificationKind)>,
    pub aborted: Vec<HostId>,
}

const CONFLICT: Status = Status::RESERVATION_CONFLICT;

impl Reservations {
    pub(crate) fn allows(&self, host: &HostId, writes: bool) -> bool {
        self.held.as_ref().is_none_or(|(kind, holder)| {
            holder == host
                || !writes && kind.lets_anyone_read()
                || kind.admits_registrants() && self.keys.contains_key(host)
        })
    }

    pub fn is_holder(&self, host: &HostId) -> bool {
        self.held.as_ref().is_some_and(|(kind, holder)| {
            holder == host || kind.is_held_by_all() && self.keys.contains_key(host)
        })
    }

    /// Carries `action` out for `host`. A refusal changes nothing.
    pub(crate) fn apply(&mut self, host: HostId, action: Action) -> Result<Effects, Status> {
        let own = self.keys.get(&host).copied();
        let check =
            |key: Option<u64>| own.filter(|own| key.is_none_or(|key| key == *own)).ok_or(CONFLICT);
        let mut effects = Effects::default();
        match action {
            Action::Register { new: 0 } => return Err(Status::INVALID_FIELD),
            Action::Register { .. } if own.is_none() && self.keys.len() == MAX_REGISTRANTS => {
                return Err(NO_ROOM);
            }
            Action::Register { new } => {
                if *self.keys.entry(host).or_insert(new) != new {
                    return Err(CONFLICT);
                }
            }
            Action::Replace { key, new: 0 } => {
                check(key)?;
                self.unregister(host, &mut effects);
            }
            Action::Replace { key, new } => {
                check(key)?;
                self.keys.insert(host, new);
            }
            Action::Acquire { key, kind } => {
                check(Some(key))?;
                let held = self.held.get_or_insert((kind, host)).0;
                return (held == kind && self.is_holder(&host)).then_some(effects).ok_or(CONFLICT);
            }
            Action::Preempt { key, kind, victim, abort } => {
                check(Some(key))?;
                self.preempt(host, kind, victim, &mut effects)?;
                let victims =
                    effects.notified.iter().filter(|it| abort && !self.keys.contains_key(&it.0));
                effects.aborted = victims.map(|it| it.0).collect();
            }
            Action::Release { key, kind } => {
                check(Some(key))?;
                match self.held.filter(|_| self.is_holder(&host)) {
                    Some((held, _)) if held != kind => return Err(Status::INVALID_FIELD),
                    Some(_) => self.release(host, &mut effects),
                    None => {}
                }
                return Ok(effects);
            }
            Action::Clear { key } => {
                check(Some(key))?;
                self.tell_others(host, NotificationKind::RESERVATION_PREEMPTED, &mut effects);
                (self.keys, self.held) = Default::default();
            }
            // Otherwise a host that has been fenced off could clear PTPL, and be let back in by a
            // restart.
            Action::Nothing if own.is_none() && !self.keys.is_empty() => return Err(CONFLICT),
            Action::Nothing => return Ok(effects),
        }
        self.generation = self.generation.wrapping_add(1);
        Ok(effects)
    }

    fn unregister(&mut self, host: HostId, effects: &mut Effects) {
        self.keys.remove(&host);
        match self.held {
            Some((kind, _)) if kind.is_held_by_all() => {
                self.held = self.keys.keys().next().map(|&other| (kind, other));
            }
            Some((_, holder)) if holder == host => self.release(host, effects),
            _ => {}
        }
    }

    fn release(&mut self, host: HostId, effects: &mut Effects) {
        if self.held.take().is_some_and(|(kind, _)| kind.admits_registrants()) {
            self.tell_others(host, NotificationKind::RESERVATION_RELEASED, effects);
        }
    }

    fn preempt(
        &mut self,
        host: HostId,
        kind: ReservationType,
        victim: u64,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let takes_over = match self.held {
            Some((held, _)) if held.is_held_by_all() => victim == 0,
            Some((_, holder)) => victim == self.keys[&holder],
            None => false,
        };
        if victim == 0 && !takes_over {
            return Err(Status::INVALID_FIELD);
        } else if victim != 0 && !self.keys.values().any(|&key| key == victim) {
            return Err(CONFLICT);
        }
        let victims =
            self.keys.extract_if(.., |&other, key| other != host && [0, *key].contains(&victim));
        let notices = victims.map(|(other, _)| (other, NotificationKind::REGISTRATION_PREEMPTED));
        effects.notified.extend(notices);
        match self.held {
            Some((held, _)) if takes_over => {
                self.held = Some((kind, host));
                if held != kind {
                    self.tell_others(host, NotificationKind::RESERVATION_RELEASED, effects);
                }
            }
            Some((held, _)) if held.is_held_by_all() => self.held = Some((held, host)),
            _ => {}
        }
        Ok(())
    }

    fn tell_others(&self, host: HostId, kind: NotificationKind, effects: &mut Effects) {
        let others = self.keys.keys().filter(|&&other| other != host);
        effects.notified.extend(others.map(|&other| (other, kind)));
    }
}

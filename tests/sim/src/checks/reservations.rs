//! Every state that a namespace's reservations can be in, given what the hosts have been told.
//!
//! Hosts change them one command at a time, and each has a key of its own. No crash changes them.

use std::collections::BTreeSet;

use farblock::reservation::{Action, Kind, Report};
use farblock::{Error, Status};

use super::Tick;

const HOSTS: usize = 3;

pub fn key_of(host: usize) -> u64 {
    host as u64 + 1
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct State {
    pub registered: [bool; HOSTS],
    /// The type's number, and its holder unless all registrants are.
    pub held: Option<(u8, Option<usize>)>,
}

impl State {
    fn allows(&self, host: usize, writes: bool) -> bool {
        match self.held {
            None => true,
            Some((1 | 3 | 5, _)) if !writes => true,
            Some((1 | 2, holder)) => holder == Some(host),
            Some(_) => self.registered[host],
        }
    }

    fn holds(&self, host: usize) -> bool {
        self.registered[host]
            && self.held.is_some_and(|it| it.1.is_none_or(|holder| holder == host))
    }

    /// The state after a command, or its status.
    fn after(mut self, host: usize, action: Action) -> Result<Self, Status> {
        let conflict = Err(Status::RESERVATION_CONFLICT);
        let taken = |kind: Kind| Some((kind as u8, ((kind as u8) < 5).then_some(host)));
        match action {
            Action::Register { .. } => self.registered[host] = true,
            _ if !self.registered[host] => return conflict,
            Action::Unregister { .. } => {
                self.registered[host] = false;
                self.held = self.held.filter(|_| (0..HOSTS).any(|host| self.holds(host)));
            }
            Action::Acquire { kind, .. } if self.held.is_none() => self.held = taken(kind),
            Action::Acquire { kind, .. } if self.held == taken(kind) => {}
            Action::Acquire { .. } => return conflict,
            Action::Release { .. } if !self.holds(host) => {}
            Action::Release { kind, .. } if self.held == taken(kind) => self.held = None,
            Action::Release { .. } => return Err(Status::INVALID_FIELD),
            Action::Clear { .. } => self = Self::default(),
            Action::Preempt { victim, kind, .. } | Action::PreemptAndAbort { victim, kind, .. } => {
                let victim = victim as usize - 1;
                if !self.registered[victim] {
                    return conflict;
                } else if self.held.is_some_and(|held| held.1 == Some(victim)) {
                    self.held = taken(kind);
                }
                self.registered[victim] = victim == host;
            }
            other => unreachable!("the workload has no {other:?}"),
        }
        Ok(self)
    }
}

#[derive(Debug)]
pub struct Possibilities {
    /// Leaving out the command that is under way.
    states: BTreeSet<State>,
    pending: Option<(usize, Action)>,
    /// Commands whose outcome nobody knows, and whether each may even be in the network still.
    doubtful: Vec<(usize, Action, bool)>,
    /// Every state since the last success, which has drained all that it forbids.
    recent: BTreeSet<State>,
    /// Each state that is no longer among those, and until when it was.
    past: Vec<(State, Tick)>,
}

impl Default for Possibilities {
    fn default() -> Self {
        let states = BTreeSet::from([State::default()]);
        Self {
            recent: states.clone(),
            states,
            pending: None,
            doubtful: Vec::new(),
            past: Vec::new(),
        }
    }
}

impl Possibilities {
    pub fn likeliest(&self) -> State {
        *self.states.last().unwrap()
    }

    /// `states`, and all that the doubtful commands can make of them.
    fn widened(&self, mut states: BTreeSet<State>) -> BTreeSet<State> {
        let mut open = Vec::from_iter(states.clone());
        while let Some(state) = open.pop() {
            let next =
                self.doubtful.iter().flat_map(|&(host, action, _)| state.after(host, action));
            open.extend(next.filter(|&next| states.insert(next)));
        }
        states
    }

    pub fn begin(&mut self, host: usize, action: Action) {
        self.pending = Some((host, action));
        self.recent.extend(
            self.widened(self.states.iter().flat_map(|it| it.after(host, action)).collect()),
        );
    }

    /// False if no possible state gives this result.
    pub fn end(&mut self, result: &Result<(), Error>, may_linger: bool, now: Tick) -> bool {
        let (host, action) = self.pending.take().expect("one has begun");
        let mut outcomes = self.states.iter().map(|state| state.after(host, action));
        match result {
            Ok(()) => {
                let states = outcomes.flatten().collect();
                self.doubtful.retain(|doubtful| doubtful.2);
                self.states = self.widened(states);
                self.past.extend(self.recent.iter().map(|&state| (state, now)));
                self.recent = self.states.clone();
                !self.states.is_empty()
            }
            Err(Error::ReservationConflict) => {
                outcomes.any(|it| it == Err(Status::RESERVATION_CONFLICT))
            }
            Err(Error::Status(status)) if status.kind() == Status::INVALID_FIELD => {
                outcomes.any(|it| it == Err(status.kind()))
            }
            Err(_) => {
                self.doubtful.push((host, action, may_linger));
                self.states = self.widened(self.states.clone());
                self.recent.extend(&self.states);
                true
            }
        }
    }

    /// Whether the host holds the reservation for certain, and alone.
    pub fn is_held_by(&self, host: usize) -> bool {
        let is_settled = self.pending.is_none() && self.doubtful.is_empty();
        is_settled
            && self
                .recent
                .iter()
                .all(|it| matches!(it.held, Some((1 | 2, Some(own))) if own == host))
    }

    /// Whether it is certain that the host does not hold it, and that every worker knows.
    pub fn is_lost_to(&self, host: usize) -> bool {
        self.recent.iter().all(|state| !state.holds(host))
    }

    /// Whether at some time since `start` the host can have been without it.
    pub fn may_have_lost(&self, host: usize, start: Tick) -> bool {
        let past = self.past.iter().filter(|it| it.1 > start).map(|it| &it.0);
        past.chain(&self.recent).any(|state| !state.holds(host))
    }

    pub fn may_land(&self, host: usize) -> bool {
        self.recent.iter().any(|state| state.allows(host, true))
    }

    /// Whether at some time since `start` a host can have been allowed this, or else refused it.
    pub fn was_possible(&self, host: usize, writes: bool, allowed: bool, start: Tick) -> bool {
        let past = self.past.iter().filter(|it| it.1 > start).map(|it| &it.0);
        past.chain(&self.recent).any(|state| state.allows(host, writes) == allowed)
    }

    pub fn allows_report(&self, report: &Report) -> bool {
        let expected = |state: &State| {
            let registrants = (0..HOSTS).filter(|&host| state.registered[host]);
            let registrants =
                registrants.map(|host| ([host as u8 + 1; 16], key_of(host), state.holds(host)));
            (state.held.map(|held| held.0), BTreeSet::from_iter(registrants))
        };
        let registrants = report.registrants.iter().map(|it| (it.host_id, it.key, it.holds));
        let found = (report.kind.map(|kind| kind as u8), registrants.collect());
        report.persistent && self.states.iter().any(|state| expected(state) == found)
    }
}

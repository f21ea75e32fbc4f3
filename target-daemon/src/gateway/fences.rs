//! Passing a host's Fence command to the gateway that has the lost controller, through the beats.
//!
//! A gateway that is down needs no asking. It ends all of its controllers after it has rejoined, and
//! before it takes any group. That holds for a controller only if the board was read after the
//! command came.

use std::collections::BTreeMap;
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_target_core::Target;
use farblock_target_core::cluster::{Board, Slot, slot_of};
use farblock_target_core::export::{FenceRequest, Fenced};

/// A command that its host has not repeated for this long is forgotten.
const MAX_AGE: Duration = Duration::from_secs(2);

/// Past these limits a host keeps asking, until there is room or the controller has expired.
const MAX_PER_HOST: usize = 1024;
const MAX_KEPT: usize = 16_384;
const MAX_IN_BEAT: usize = 64;

#[derive(Default)]
pub struct Fences {
    /// When each command last came, and its answer if there is one.
    all: BTreeMap<FenceRequest, (Timestamp, Option<Fenced>)>,
    per_host: BTreeMap<String, usize>,
}

impl Fences {
    /// Takes the answer to a command, or else remembers the command.
    pub fn ask(&mut self, request: FenceRequest, now: Timestamp) -> Option<Fenced> {
        let count = self.per_host.entry(request.host.clone()).or_default();
        match self.all.remove(&request) {
            Some((_, Some(answer))) => return Some(answer),
            Some(_) => {}
            None if *count >= MAX_PER_HOST || self.all.len() >= MAX_KEPT => return None,
            None => *count += 1,
        }
        self.all.insert(request, (now, None));
        None
    }

    pub fn is_waiting(&self) -> bool {
        self.all.values().any(|(_, answer)| answer.is_none())
    }

    /// The commands that have no answer yet.
    pub fn waiting(&mut self, now: Timestamp) -> Vec<FenceRequest> {
        self.all.retain(|_, (asked, _)| now < *asked + MAX_AGE);
        self.per_host.clear();
        self.all.keys().for_each(|it| *self.per_host.entry(it.host.clone()).or_default() += 1);
        self.all.iter().filter(|(_, (_, answer))| answer.is_none()).map(|it| it.0.clone()).collect()
    }

    /// Answers those commands that were `asked` before `board` was read, as far as that tells.
    pub fn settle(&mut self, asked: &[FenceRequest], board: &Board) {
        for request in asked {
            let Some((_, answer)) = self.all.get_mut(request) else { continue };
            let beat = board.beat(slot_of(request.controller_id));
            let given = beat.and_then(|it| it.fenced.iter().find(|it| it.0 == *request));
            *answer =
                if is_up(request, board) { given.map(|it| it.1) } else { Some(Fenced::Drained) };
        }
    }
}

fn is_up(request: &FenceRequest, board: &Board) -> bool {
    board.map.gateways.get(&slot_of(request.controller_id)).is_some_and(|it| it.instance.is_some())
}

pub fn to_pass_on(asked: &[FenceRequest], board: &Board) -> Vec<FenceRequest> {
    asked.iter().filter(|it| is_up(it, board)).take(MAX_IN_BEAT).cloned().collect()
}

/// Carries out the commands that other gateways have passed on to the one in `slot`.
pub fn carry_out(board: &Board, slot: Slot, target: &Target) -> Vec<(FenceRequest, Fenced)> {
    let all = board
        .map
        .incarnations()
        .filter_map(|(incarnation, _)| board.beat(incarnation.slot))
        .flat_map(|it| &it.fences);
    let own = all.filter(|it| slot_of(it.controller_id) == slot);
    own.map(|request| (request.clone(), target.fence(request))).collect()
}

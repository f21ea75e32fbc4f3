//! Changing the catalog: one gateway at a time, and with every gateway following.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use farblock_backend::rbd::Omap;
use farblock_target_api::{Error, ErrorCode};
use farblock_target_core::cluster::{Board, Change, Map, Seat};
use uuid::Uuid;

use super::catalog::Catalog;
use super::{Gateway, State};

/// How long a change waits for another to end, and for all gateways to follow it.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The lock on a pool's catalog. The heartbeat gives it up once this is dropped.
pub struct ChangeLock(Arc<Gateway>);

impl Drop for ChangeLock {
    fn drop(&mut self) {
        self.0.tell(|state| state.is_changing = false);
    }
}

impl Gateway {
    /// This gateway's seat, or why it can change nothing now.
    pub fn seat(&self) -> Result<Seat> {
        let state = self
            .wait(self.lease_time, |it| it.membership.as_ref().is_some_and(|it| it.lease.lasts()));
        let reason = match &state.membership {
            Some(membership) if membership.lease.lasts() => return Ok(membership.seat),
            Some(_) => {
                state.fault.clone().unwrap_or("Ceph does not answer. See `ceph status`".into())
            }
            None => self.why_outside(&state),
        };
        bail!(
            ErrorCode::PoolOffline
                .with(format!("pool {} cannot be changed now: {reason}", self.pool_name))
        )
    }

    /// Takes the lock, and returns once this gateway has followed every earlier change.
    pub fn lock(self: &Arc<Self>) -> Result<ChangeLock> {
        let (deadline, pool) = (Instant::now() + TIMEOUT, &self.pool_name);
        let mut state = self.wait(TIMEOUT, |it| !it.is_changing);
        ensure!(!state.is_changing, "another change of pool {pool} is still being made. Try again");
        state.is_changing = true;
        drop(state);
        let lock = ChangeLock(self.clone());

        loop {
            let (seat, mut holder) = (self.seat()?, None);
            let epoch = self.store.update(|map, _| {
                ensure!(
                    map.is_up(seat),
                    "this gateway has been expelled from pool {pool}. Try again"
                );
                holder = map.change.as_ref().map(|it| it.seat).filter(|&it| it != seat);
                if holder.is_none() {
                    map.change =
                        Some(Change { seat, closed: BTreeSet::new(), asked: BTreeSet::new() });
                }
                Ok(Omap::new())
            })?;
            self.tell(|_| ());
            let rest = deadline.saturating_duration_since(Instant::now());
            let Some(holder) = holder else {
                let is_followed =
                    |it: &State| it.cue.as_ref().is_some_and(|it| it.board.map.epoch >= epoch);
                ensure!(
                    is_followed(&self.wait(TIMEOUT, is_followed)),
                    "this gateway lags behind pool {pool}. See its log"
                );
                return Ok(lock);
            };
            ensure!(
                !rest.is_zero(),
                "gateway {} is still changing pool {pool}. Try again",
                holder.slot
            );
            drop(self.wait(rest, |it| it.board.map.epoch > epoch));
        }
    }

    /// As [`Store::update`](super::Store::update), for the holder of the lock.
    pub fn change(
        &self,
        mut change: impl FnMut(&mut Map, &Catalog) -> Result<Omap>,
    ) -> Result<u64> {
        let seat = self.state().membership.as_ref().map(|it| it.seat);
        let epoch = self.store.update(|map, catalog| {
            ensure!(
                map.change.as_ref().is_some_and(|it| Some(it.seat) == seat),
                "this gateway was expelled from pool {} during the change. Try again",
                self.pool_name
            );
            change(map, catalog)
        });
        self.tell(|_| epoch)
    }

    /// Returns once no gateway can do what the catalog forbids. Each has then followed it, or has
    /// been expelled and its clients blocklisted. Hold the lock.
    pub fn settle(&self) -> Result<Arc<Board>> {
        let epoch = self
            .store
            .read_board()
            .map_err(|it| Error::unfinished(format!("{it:#}")))?
            .board
            .map
            .epoch;
        let is_settled =
            |it: &State| it.board.map.epoch >= epoch && it.board.straggler(epoch).is_none();
        let state = self.wait(TIMEOUT + self.lease_time, is_settled);
        if !is_settled(&state) {
            let who = state
                .board
                .straggler(epoch)
                .map_or("Ceph".to_owned(), |it| format!("gateway {it}"));
            bail!(Error::unfinished(format!(
                "{who} has not confirmed it. See `farblockd status`, and repeat the command"
            )));
        }
        Ok(state.board.clone())
    }

    /// Returns once no gateway has these images open. Hosts wait for them until the next call, or
    /// until the lock is given up.
    pub fn close_images(&self, images: &[Uuid]) -> Result<()> {
        self.ask_all(|change| change.closed = images.iter().copied().collect()).map(drop)
    }

    /// A host that is connected to an image at any gateway, and whether the image is reserved.
    pub fn usage(&self, image: Uuid) -> Result<(Option<String>, bool)> {
        let board = self.ask_all(|change| change.asked = [image].into())?;
        let mut beats = board.map.seats().filter_map(|(seat, _)| board.beat(seat.slot));
        let is_reserved = beats.clone().any(|it| it.reserved.contains(&image));
        Ok((beats.find_map(|it| it.users.get(&image).cloned()), is_reserved))
    }

    /// Nothing has changed if this fails.
    fn ask_all(&self, ask: impl Fn(&mut Change)) -> Result<Arc<Board>> {
        self.change(|map, _| {
            map.change.iter_mut().for_each(&ask);
            Ok(Omap::new())
        })?;
        let late = || {
            format!("a gateway of pool {} does not answer. See `farblockd status`", self.pool_name)
        };
        self.settle().ok().with_context(late)
    }
}

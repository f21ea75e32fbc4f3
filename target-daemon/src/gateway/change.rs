//! Changing the catalog: one gateway at a time, and with every gateway following.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use farblock_backend::rbd::Omap;
use farblock_nvme::Nqn;
use farblock_target_api::{Error, ErrorCode};
use farblock_target_core::cluster::{Board, Change, Incarnation, Map};
use uuid::Uuid;

use super::catalog::Catalog;
use super::{Gateway, State};

/// How long a change waits for another to end, and for all gateways to follow it.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The lock on a pool's catalog. The heartbeat gives it up once this is dropped.
#[derive(derive_more::Deref)]
pub struct ChangeLock(Arc<Gateway>);

impl Drop for ChangeLock {
    fn drop(&mut self) {
        self.0.tell(|state| state.is_changing = false);
    }
}

impl Gateway {
    /// This gateway's incarnation, or why it can change nothing now.
    pub fn incarnation(&self) -> Result<Incarnation> {
        let state = self.wait(self.lease_time, State::has_lease);
        let reason = match &state.membership {
            Some(membership) if membership.lease.lasts() => return Ok(membership.incarnation),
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
            let (incarnation, mut holder) = (self.incarnation()?, None);
            let epoch = self.store.update(|map, _| {
                ensure!(
                    map.is_up(incarnation),
                    "this gateway has been expelled from pool {pool}. Try again"
                );
                holder =
                    map.change.as_ref().map(|it| it.incarnation).filter(|&it| it != incarnation);
                if holder.is_none() {
                    let (disconnected, closed, asked) = Default::default();
                    map.change = Some(Change {
                        incarnation,
                        id: Uuid::new_v4(),
                        disconnected,
                        closed,
                        asked,
                    });
                }
                Ok(Omap::new())
            })?;
            self.tell(|_| ());
            let rest = deadline.saturating_duration_since(Instant::now());
            let Some(holder) = holder else {
                let is_followed = |it: &State| {
                    it.assignment.as_ref().is_some_and(|it| it.board.map.epoch >= epoch)
                };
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
        let incarnation = self.state().membership.as_ref().map(|it| it.incarnation);
        let epoch = self.store.update(|map, catalog| {
            ensure!(
                map.change.as_ref().is_some_and(|it| Some(it.incarnation) == incarnation),
                "this gateway was expelled from pool {} during the change. Try again",
                self.pool_name
            );
            change(map, catalog)
        });
        self.tell(|_| epoch)
    }

    /// Returns once no gateway can do what the catalog forbids. Each has then followed it, or has
    /// been expelled and its clients blocklisted.
    pub fn settle(&self) -> Result<Arc<Board>> {
        let outcome = self.await_all();
        self.state().is_unconfirmed = outcome.is_err();
        outcome
    }

    /// Whether a gateway may still lack a change that this one has made.
    pub fn is_unconfirmed(&self) -> bool {
        self.state().is_unconfirmed
    }

    fn await_all(&self) -> Result<Arc<Board>> {
        let epoch = self
            .store
            .read_board()
            .map_err(|it| Error::unfinished(format!("{it:#}")))?
            .board
            .map
            .epoch;
        let is_settled =
            |it: &State| it.board.map.epoch >= epoch && it.board.unconfirmed_by(epoch).is_none();
        let state = self.wait(TIMEOUT + self.lease_time, is_settled);
        if !is_settled(&state) {
            let who = state
                .board
                .unconfirmed_by(epoch)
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

    /// A host that is connected to an image at any gateway.
    pub fn user(&self, image: Uuid) -> Result<Option<String>> {
        let board = self.ask_all(|change| change.asked = [image].into())?;
        Ok(board
            .map
            .incarnations()
            .find_map(|(incarnation, _)| board.beat(incarnation.slot)?.users.get(&image).cloned()))
    }

    /// Ends a host's controllers at every gateway, in one subsystem or with `None` in all.
    pub fn disconnect(&self, host: &Nqn, only: Option<&Nqn>) -> Result<()> {
        self.ask_all(|change| {
            change.disconnected = Some((host.to_string(), only.map(Nqn::to_string)))
        })
        .map(drop)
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

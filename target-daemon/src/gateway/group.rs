//! The thread of one group at one gateway. It does the group's [`Duty`], through a RADOS client that
//! serves no other group, and ends when there is none.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, bail};
use farblock_backend::rbd::{Client, Image, Omap, RbdBackend};
use farblock_target_core::cluster::{Duty, GroupId, Map, Seat};
use farblock_target_core::export::{Absence, Storage};
use tracing::{error, info, warn};
use uuid::Uuid;

use super::catalog::Entry;
use super::{Cue, Gateway, Membership, State, image};
use crate::pool::Record;

/// How often a lost image is noticed, and what has failed is tried again.
const PERIOD: Duration = Duration::from_millis(500);
/// How long workers may take to let go of an image whose operations have ended.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
const IMAGES_AT_ONCE: usize = 8;

/// What a group's thread tells the heartbeat.
#[derive(Default)]
pub struct GroupReport {
    /// The epoch whose images it has open. `None` if it has none.
    pub applied: Option<u64>,
    pub fault: Option<String>,
    pub image_faults: BTreeMap<Uuid, String>,
}

struct GroupThread {
    gateway: Arc<Gateway>,
    id: GroupId,
    /// The client, and the membership that it may be named a holder in.
    client: Option<(Arc<Client>, Seat)>,
    open: BTreeMap<Uuid, OpenImage>,
    offline: BTreeMap<Uuid, Outage>,
    /// The client can no longer serve.
    is_broken: bool,
}

struct OpenImage {
    entry: Arc<Entry>,
    image: Arc<Image>,
    backend: Option<RbdBackend>,
}

struct Outage {
    entry: Arc<Entry>,
    reason: String,
    since: Instant,
    retry_at: Instant,
}

impl Cue {
    fn duty(&self, group: GroupId) -> Duty<'_> {
        self.membership.as_ref().map_or(Duty::Nothing, |it| self.board.map.duty(group, it.seat))
    }
}

/// Starts a thread for each group that has a duty and no thread.
pub(super) fn start_missing(gateway: &Arc<Gateway>, state: &mut State, cue: &Cue) -> Result<()> {
    for &id in cue.board.map.groups.keys().filter(|&&id| cue.duty(id) != Duty::Nothing) {
        if let std::collections::btree_map::Entry::Vacant(report) = state.groups.entry(id) {
            let (gateway, (client, open, offline, is_broken)) =
                (gateway.clone(), Default::default());
            let group = GroupThread { gateway, id, client, open, offline, is_broken };
            thread::Builder::new().name(format!("group-{id}")).spawn(|| group.run())?;
            report.insert(GroupReport::default());
        }
    }
    Ok(())
}

impl GroupThread {
    fn run(mut self) {
        // The epoch of the last cue, and that of this thread's last change to the map.
        let (mut seen, mut written) = (0, 0);
        loop {
            let is_new = |it: &State| it.cue.as_ref().is_some_and(|it| it.board.map.epoch > seen);
            let mut state = self.gateway.wait(PERIOD, is_new);
            let cue = state.cue.clone().expect("a cue has started this thread");
            seen = cue.board.map.epoch;
            let duty = if state.is_stopped { Duty::Nothing } else { cue.duty(self.id) };
            if duty == Duty::Nothing && self.client.is_none() {
                state.groups.remove(&self.id);
                return self.gateway.changed.notify_all();
            } else if seen < written && !state.is_stopped {
                continue;
            } else if let Duty::Serve(_) = duty {
                state.groups.entry(self.id).or_default().applied.get_or_insert(seen - 1);
            }
            drop(state);

            let outcome = self.act(duty, &cue);
            written = written.max(*outcome.as_ref().unwrap_or(&0));
            self.report(outcome.err(), seen);
        }
    }

    /// Gives the epoch of its change to the map, or 0.
    fn act(&mut self, duty: Duty<'_>, cue: &Cue) -> Result<u64> {
        let (id, seat) = (self.id, cue.membership.as_ref().map(|it| it.seat));
        self.is_broken |= self.open.values().flat_map(|it| &it.backend).any(RbdBackend::is_lost);
        let client = self.client.as_ref().filter(|it| Some(it.1) == seat && !self.is_broken);
        let usable = client.map(|it| it.0.clone());
        let is_own = |address| usable.as_ref().is_some_and(|it| it.address() == address);
        match (duty, &cue.membership) {
            (Duty::Serve(holder), Some(membership)) if is_own(holder) => {
                self.serve(&usable.expect("it is the holder"), cue, membership).map(|()| 0)
            }
            (Duty::Release(holder), _) if is_own(holder) => {
                self.close(|_| true).inspect_err(|_| self.is_broken = true)?;
                let epoch = self.update(|map| map.release(id, holder))?;
                info!("pool {}: released group {id}", self.gateway.pool_name);
                Ok(epoch)
            }
            (Duty::Serve(holder) | Duty::Release(holder), _) => {
                warn!(
                    "pool {}: the client {holder} can no longer serve group {id}",
                    self.gateway.pool_name
                );
                self.give_up();
                self.update(|map| map.abandon(id, holder))
            }
            (Duty::Claim(_) | Duty::Prepare, Some(membership)) => {
                let client = match usable.filter(|_| self.open.is_empty()) {
                    Some(client) => client,
                    None => self.connect(membership.seat)?,
                };
                let Duty::Claim(old) = duty else { return Ok(0) };
                self.claim(&client, membership.seat, old).inspect_err(|it| self.note_fencing(it))
            }
            _ => self.disconnect().map(|()| 0),
        }
    }

    fn update(&self, change: impl Fn(&mut Map)) -> Result<u64> {
        let epoch = self.gateway.store.update(|map, _| {
            change(map);
            Ok(Omap::new())
        });
        self.gateway.tell(|_| epoch)
    }

    fn connect(&mut self, seat: Seat) -> Result<Arc<Client>> {
        self.disconnect()?;
        let client = Client::connect(&self.gateway.store.login, None)?;
        self.client = Some((client.clone(), seat));
        Ok(client)
    }

    fn disconnect(&mut self) -> Result<()> {
        self.give_up();
        self.close(|_| true)?;
        (self.client, self.is_broken) = (None, false);
        Ok(())
    }

    fn give_up(&mut self) {
        self.open.values().flat_map(|it| &it.backend).for_each(RbdBackend::give_up);
        self.is_broken = true;
    }

    fn note_fencing(&mut self, error: &anyhow::Error) {
        self.is_broken |= error.downcast_ref::<io::Error>().is_some_and(Client::is_fenced_by);
    }

    fn claim(&self, client: &Client, seat: Seat, old: Option<&str>) -> Result<u64> {
        let (id, pool) = (self.id, &self.gateway.pool_name);
        if let Some(old) = old {
            client.blocklist(old)?;
            self.gateway.state().takeovers += 1;
            info!(
                "pool {pool}: taking group {id} over from the client {old}, which is blocklisted"
            );
        }
        // Another gateway may have blocklisted a holder since this client connected.
        client.catch_up()?;
        self.update(|map| map.claim(id, seat, client.address(), old))
    }

    /// Makes the open images those of the cue.
    fn serve(&mut self, client: &Arc<Client>, cue: &Cue, membership: &Membership) -> Result<()> {
        let wanted = cue.images.get(&self.id).map_or(&[][..], Vec::as_slice);
        let clearings = BTreeMap::from_iter(wanted.iter().map(|it| (it.record.uuid, it.clearings)));
        self.close(|it| clearings.get(&it.record.uuid) != Some(&it.clearings))?;

        let is_due = |uuid| self.offline.get(uuid).is_none_or(|it| it.retry_at <= Instant::now());
        let missing = wanted
            .iter()
            .filter(|it| !self.open.contains_key(&it.record.uuid) && is_due(&it.record.uuid));
        let missing = Vec::from_iter(missing.cloned());
        let outcomes =
            in_parallel(&missing, |entry| self.open_image(client, entry, cue, membership));
        for (entry, outcome) in missing.into_iter().zip(outcomes) {
            match outcome {
                Ok(open) => {
                    if self.offline.remove(&entry.record.uuid).is_some() {
                        info!("{} is online again", entry.record.name);
                    }
                    self.open.insert(entry.record.uuid, open);
                }
                Err(error) => self.note_outage(entry, &error, cue.offline_timeout)?,
            }
        }
        Ok(())
    }

    fn open_image(
        &self,
        client: &Arc<Client>,
        entry: &Arc<Entry>,
        cue: &Cue,
        membership: &Membership,
    ) -> Result<OpenImage> {
        let image = Arc::new(image::lock(client, entry, &cue.board.map.former_clients)?);
        let backend = RbdBackend::new(image.clone(), membership.lease.clone());
        let reservations = Some(image::reservations(client, entry, &image)?);
        let storage = Storage { reservations, ..Storage::new(Arc::new(backend.clone())) };
        let target = self.gateway.target().context("the daemon is stopping")?;
        target.activate(&entry.record.nqn(), entry.record.nsid(), storage)?;
        Ok(OpenImage { entry: entry.clone(), image, backend: Some(backend) })
    }

    /// Hosts wait for an image that cannot be opened, until `timeout`.
    fn note_outage(
        &mut self,
        entry: Arc<Entry>,
        error: &anyhow::Error,
        timeout: Duration,
    ) -> Result<()> {
        self.note_fencing(error);
        let (reason, now) = (format!("{error:#}"), Instant::now());
        let (record @ Record { name, uuid, .. }, nqn) = (&entry.record, entry.record.nqn());
        let before = self.offline.remove(uuid);
        if before.as_ref().is_none_or(|it| it.reason != reason) {
            error!(subsystem = %nqn, reason, "{name} is offline: {reason}");
        }
        let (since, nsid, name) = (before.map_or(now, |it| it.since), record.nsid(), name.clone());
        let retry_at = now + (now - since).min(10 * PERIOD);
        self.offline.insert(*uuid, Outage { entry: entry.clone(), reason, since, retry_at });

        let target = self.gateway.target().filter(|_| now - since >= timeout);
        if let Some(target) = target.filter(|it| it.absence(&nqn, nsid) == Some(Absence::Standby)) {
            target.take_offline(&nqn, nsid)?;
            target.fail_offline(&nqn, nsid)?;
            error!(subsystem = %nqn, "{name} has been offline for too long, so its I/O now fails");
        }
        Ok(())
    }

    /// Puts the images that `is_meant` picks on standby, and gives up their locks once their
    /// operations have ended.
    fn close(&mut self, is_meant: impl Fn(&Entry) -> bool) -> Result<()> {
        let offline = self.offline.extract_if(.., |_, it| is_meant(&it.entry)).map(|it| it.1.entry);
        let offline = Vec::from_iter(offline);
        let open = self.open.values().map(|it| &it.entry).filter(|it| is_meant(it));
        for Entry { record, .. } in offline.iter().chain(open).map(Arc::as_ref) {
            let Some(target) = self.gateway.target() else { break };
            // This fails too if the namespace has been removed.
            match target.deactivate(&record.nqn(), record.nsid()) {
                Err(error) if target.is_active(&record.nqn(), record.nsid()) => bail!(error),
                _ => {}
            }
        }

        let deadline = Instant::now() + RELEASE_TIMEOUT;
        for open in self.open.values_mut().filter(|it| is_meant(&it.entry)) {
            open.backend.take().inspect(RbdBackend::give_up);
            while Arc::strong_count(&open.image) > 1 {
                if Instant::now() > deadline {
                    self.is_broken = true;
                    bail!("Ceph has not finished the operations on {}", open.entry.record.name);
                }
                thread::sleep(Duration::from_millis(1));
            }
        }
        let closed = self.open.extract_if(.., |_, it| is_meant(&it.entry));
        in_parallel(closed, drop);
        Ok(())
    }

    fn report(&self, error: Option<anyhow::Error>, epoch: u64) {
        let (fault, mut state) = (error.map(|error| format!("{error:#}")), self.gateway.state());
        let report = state.groups.entry(self.id).or_default();
        if let Some(reason) = fault.as_ref().filter(|_| report.fault != fault) {
            error!(reason, "pool {}: group {}: {reason}", self.gateway.pool_name, self.id);
        }
        let applied = match () {
            () if self.open.is_empty() => None,
            () if fault.is_none() && !self.is_broken => Some(epoch),
            () => report.applied,
        };
        let is_news = report.applied != applied;
        let image_faults =
            self.offline.iter().map(|(&uuid, it)| (uuid, it.reason.clone())).collect();
        *report = GroupReport { applied, fault, image_faults };
        state.is_nudged |= is_news;
        if is_news {
            self.gateway.changed.notify_all();
        }
    }
}

/// Opening or closing an image takes several round trips to Ceph, and hosts are waiting.
fn in_parallel<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let (mut items, mut results) = (items.into_iter().peekable(), Vec::new());
    while items.peek().is_some() {
        thread::scope(|scope| {
            let some = items.by_ref().take(IMAGES_AT_ONCE);
            let threads = Vec::from_iter(some.map(|item| scope.spawn(|| work(item))));
            results.extend(threads.into_iter().map(|it| it.join().expect("it has not panicked")));
        });
    }
    results
}

//! The images that one group's client has open.
//!
//! librbd waits for Ceph without end, so each image has a thread that opens it, and another that
//! closes it. One that hangs thus holds up neither the group nor its other images.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use farblock_backend::rbd::{Client, Image, RbdBackend};
use farblock_target_core::Target;
use farblock_target_core::export::{Absence, Storage};
use tracing::{error, info};
use uuid::Uuid;

use super::catalog::Entry;
use super::{Assignment, Membership, image};

const OPENING_AT_ONCE: usize = 8;
/// An image that has not opened by then counts as offline, and no longer holds up the next.
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long closing waits for an image's operations, and for its lock to be given up.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

pub struct Holding {
    pub client: Arc<Client>,
    pub membership: Membership,
    target: Weak<Target>,
    images: BTreeMap<Uuid, HeldImage>,
    /// Ceph has refused the client itself.
    is_fenced: bool,
    /// Wakes the group's thread when an image has opened.
    progress: (Sender<()>, Receiver<()>),
}

struct HeldImage {
    entry: Arc<Entry>,
    phase: Phase,
    /// Why it has failed to open, and since when.
    outage: Option<(String, Instant)>,
}

enum Phase {
    /// It is to be opened at this time.
    Due(Instant),
    Opening(Receiver<Result<(OpenImage, Storage)>>, Instant),
    Open(OpenImage),
}

struct OpenImage {
    image: Arc<Image>,
    backend: RbdBackend,
}

impl Holding {
    pub fn new(client: Arc<Client>, membership: Membership, target: Weak<Target>) -> Self {
        Self {
            client,
            membership,
            target,
            images: BTreeMap::new(),
            is_fenced: false,
            progress: mpsc::channel(),
        }
    }

    pub fn has_images(&self) -> bool {
        !self.images.is_empty()
    }

    pub fn is_lost(&self) -> bool {
        self.is_fenced
            || self
                .images
                .values()
                .any(|it| matches!(&it.phase, Phase::Open(it) if it.backend.is_lost()))
    }

    /// Whether some image is being opened for the first time.
    pub fn is_opening(&self) -> bool {
        self.images.values().any(|it| it.outage.is_none() && !matches!(it.phase, Phase::Open(_)))
    }

    pub fn faults(&self) -> BTreeMap<Uuid, String> {
        self.images.iter().filter_map(|(&uuid, it)| Some((uuid, it.outage.clone()?.0))).collect()
    }

    /// Closes the images that are not `wanted`, and takes the others a step further. After an error
    /// the client must be abandoned.
    pub fn serve(&mut self, wanted: &[Arc<Entry>], assignment: &Assignment) -> Result<()> {
        let clearings = BTreeMap::from_iter(wanted.iter().map(|it| (it.record.uuid, it.clearings)));
        self.close(|it| clearings.get(&it.record.uuid) != Some(&it.clearings))?;
        let now = Instant::now();
        for entry in wanted {
            let new = || HeldImage { entry: entry.clone(), phase: Phase::Due(now), outage: None };
            self.images.entry(entry.record.uuid).or_insert_with(new).entry = entry.clone();
        }

        let is_opening = |it: &&HeldImage| matches!(it.phase, Phase::Opening(_, since) if now < since + OPEN_TIMEOUT);
        let room = OPENING_AT_ONCE.saturating_sub(self.images.values().filter(is_opening).count());
        let due = self
            .images
            .values_mut()
            .filter(|it| matches!(it.phase, Phase::Due(time) if time <= now));
        for held in due.take(room) {
            let (client, entry, lease) =
                (self.client.clone(), held.entry.clone(), self.membership.lease.clone());
            let ((sender, outcome), progress, board) =
                (mpsc::channel(), self.progress.0.clone(), assignment.board.clone());
            let open = move || {
                let image = Arc::new(image::lock(&client, &entry, &board.map.former_clients)?);
                let backend = RbdBackend::new(image.clone(), lease);
                let reservations =
                    Some(image::reservations(&client, &entry, Some(backend.clone()))?);
                let storage = Storage { reservations, ..Storage::new(Arc::new(backend.clone())) };
                Ok((OpenImage { image, backend }, storage))
            };
            thread::Builder::new().name("open-image".into()).spawn(move || {
                _ = sender.send(open());
                _ = progress.send(());
            })?;
            held.phase = Phase::Opening(outcome, now);
        }
        if self.is_opening() {
            _ = self.progress.1.recv_timeout(Duration::from_millis(100));
        }
        self.progress.1.try_iter().for_each(drop);

        let target = self.target.upgrade().context("the daemon is stopping")?;
        for held in self.images.values_mut() {
            if let Err(error) = held.activate(&target) {
                self.is_fenced |=
                    error.downcast_ref::<io::Error>().is_some_and(Client::is_fenced_by);
                held.note_outage(format!("{error:#}"), &target, assignment.offline_timeout);
            }
        }
        Ok(())
    }

    /// Puts the images that `is_meant` picks on standby, and waits until they are closed. After an
    /// error some may still write.
    pub fn close(&mut self, is_meant: impl Fn(&Entry) -> bool) -> Result<()> {
        let (sender, closed) = mpsc::channel::<()>();
        self.start_closing(is_meant, sender)?;
        let is_late = closed.recv_timeout(CLOSE_TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout);
        ensure!(!is_late, "Ceph has not finished an image's operations in {CLOSE_TIMEOUT:?}");
        Ok(())
    }

    /// Each image keeps a clone of `sender` until it is closed.
    fn start_closing(
        &mut self,
        is_meant: impl Fn(&Entry) -> bool,
        sender: Sender<()>,
    ) -> io::Result<()> {
        let (target, mut outcome) = (self.target.upgrade(), Ok(()));
        for (_, HeldImage { entry, phase, .. }) in
            self.images.extract_if(.., |_, it| is_meant(&it.entry))
        {
            target.iter().for_each(|it| it.stand_by(&entry.record.nqn(), entry.record.nsid()));
            let sender = sender.clone();
            let close = move || {
                match phase {
                    Phase::Due(_) => {}
                    Phase::Opening(outcome, _) => drop(outcome.recv()),
                    Phase::Open(open) => open.close(),
                }
                drop(sender);
            };
            outcome = outcome
                .and(thread::Builder::new().name("close-image".into()).spawn(close).map(drop));
        }
        outcome
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        for held in self.images.values() {
            if let Phase::Open(open) = &held.phase {
                open.backend.give_up();
            }
        }
        _ = self.start_closing(|_| true, mpsc::channel().0);
    }
}

impl OpenImage {
    /// Each worker keeps the image until its operations on it have ended.
    fn close(self) {
        let (Self { mut image, backend }, start) = (self, Instant::now());
        drop(backend);
        while let Err(shared) = Arc::try_unwrap(image) {
            image = shared;
            thread::sleep(
                (start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_secs(1)),
            );
        }
    }
}

impl HeldImage {
    /// Gives the target the image, if it has just opened.
    fn activate(&mut self, target: &Target) -> Result<()> {
        let Phase::Opening(outcome, since) = &self.phase else { return Ok(()) };
        let Ok(outcome) = outcome.try_recv() else {
            ensure!(
                since.elapsed() < OPEN_TIMEOUT,
                "Ceph does not answer for its image. See `ceph status`"
            );
            return Ok(());
        };
        let (record, now) = (&self.entry.record, Instant::now());
        let delay = self.outage.as_ref().map_or(Duration::ZERO, |it| now - it.1);
        self.phase = Phase::Due(now + delay.min(MAX_RETRY_DELAY));
        let (open, storage) = outcome?;
        target.activate(&record.nqn(), record.nsid(), storage)?;
        self.phase = Phase::Open(open);
        if self.outage.take().is_some() {
            info!("{} is online again", record.name);
        }
        Ok(())
    }

    /// Hosts wait for an image that cannot be opened, until `timeout`.
    fn note_outage(&mut self, reason: String, target: &Target, timeout: Duration) {
        let (record, before) = (&self.entry.record, self.outage.take());
        let (name, nqn, nsid) = (&record.name, record.nqn(), record.nsid());
        if before.as_ref().is_none_or(|it| it.0 != reason) {
            error!(subsystem = %nqn, reason, "{name} is offline: {reason}");
        }
        let since = before.map_or_else(Instant::now, |it| it.1);
        self.outage = Some((reason, since));
        if since.elapsed() >= timeout && target.absence(&nqn, nsid) == Some(Absence::Standby) {
            _ = target.take_offline(&nqn, nsid).and_then(|_| target.fail_offline(&nqn, nsid));
            error!(subsystem = %nqn, "{name} has been offline for too long, so its I/O now fails");
        }
    }
}

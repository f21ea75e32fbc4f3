//! The workers behind the async API, the blocking API and the FUSE mount.
//!
//! A caller checks its [`Request`], takes its place in the namespace's [`WriteOrder`], and posts a
//! job to a worker. The worker owns a polled queue: it cuts the job into parts of whole blocks,
//! runs them in parallel, and calls back. The job keeps its memory alive, so the caller may go away.
//! Only a [`Transfer`](super::Transfer) borrows memory, and it waits for its jobs when it is dropped.

mod job;
mod order;
mod read_modify_write;
mod request;
mod responder;
mod worker;

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use async_lock::{Semaphore, SemaphoreGuardArc};
use farblock_fabric::fork::ProcessBound;
use farblock_fabric::{Reactor, cores, numa};
use farblock_nvme::Nsid;

use self::job::Job;
pub(crate) use self::job::Recipient;
pub use self::job::{MAX_CHILD_IO_BYTES, Reply};
pub(crate) use self::order::WriteOrder;
pub use self::request::Request;
pub(crate) use self::responder::{Receiver, Responder};
pub use self::worker::Worker;
use self::worker::{Mailbox, Message};
use super::polled::{NewReactor, Subsystem};
use crate::io::IoKind;
use crate::types::thread::{spawn, thread_panicked};
use crate::types::{Error, NamespaceInfo, Options, Result};

/// How many jobs may be outstanding for each worker. Beyond that, callers wait for a slot.
const JOBS_PER_WORKER: usize = 1024;

/// The load from which jobs go to another worker. Below it, waking one costs more than it gains.
const BUSY_LOAD: usize = 16;

/// The workers of one subsystem. On drop they finish their jobs, and end.
pub struct Workers {
    /// Dropped first, so that it is never the last clone, whose drop waits for the target.
    subsystem: Subsystem,
    mailboxes: ProcessBound<Mailboxes>,
    slots: Arc<Semaphore>,
}

struct Mailboxes {
    all: Vec<Arc<Mailbox>>,
}

/// Which worker runs a job.
pub(crate) enum Placement {
    /// The least busy one. The job holds one of a bounded number of slots.
    AnyWorker(#[expect(dead_code, reason = "it is only held")] SemaphoreGuardArc),
    /// The one with this index. The caller bounds its own jobs.
    Worker(usize),
}

/// A worker on its way to the thread that will poll it.
pub struct NewWorker {
    subsystem: Subsystem,
    near: Option<BTreeSet<usize>>,
    deadline: Option<Duration>,
    started: mpsc::Sender<Result<Arc<Mailbox>>>,
}

impl NewWorker {
    /// Makes its queue on the calling thread, which moves near the NICs, and lets `prepare` see it.
    /// A failure goes to the caller of [`Workers::start_with`].
    pub fn build(self, prepare: impl FnOnce(&Worker) -> Result<()>) -> Option<Worker> {
        self.build_on(Reactor::sharing_its_thread, prepare)
    }

    fn build_on(
        self,
        new: NewReactor,
        prepare: impl FnOnce(&Worker) -> Result<()>,
    ) -> Option<Worker> {
        if let Some(near) = self.near {
            // A worker that cannot be pinned is only slower.
            _ = cores::pin(near);
        }
        let built = self.subsystem.queue_on(new).and_then(|mut queue| {
            queue.engine.confirm_writes();
            let worker = Worker::new(queue, self.deadline);
            prepare(&worker).map(|()| worker)
        });
        _ = self.started.send(built.as_ref().map(|it| it.mailbox.clone()).map_err(Error::clone));
        built.ok()
    }
}

impl Workers {
    /// Starts [`Options::queues`] workers, each on a thread of its own.
    pub fn start(subsystem: Subsystem, options: &Options) -> Result<Arc<Self>> {
        Self::start_with(subsystem, options, |index, new| {
            spawn(&format!("farblock-io-{index}"), || {
                _ = new.build_on(Reactor::new, |_| Ok(())).map(Worker::run)
            })
        })
    }

    /// Starts [`Options::queues`] workers. `place` gives each, by its index, to a thread.
    pub fn start_with(
        subsystem: Subsystem,
        options: &Options,
        place: impl Fn(usize, NewWorker) -> Result<()>,
    ) -> Result<Arc<Self>> {
        let slots = Arc::new(Semaphore::new(JOBS_PER_WORKER.saturating_mul(options.queues)));
        let mut workers =
            Self { subsystem, mailboxes: ProcessBound::new(Mailboxes { all: Vec::new() }), slots };
        let near = cores_near_the_paths(&workers.subsystem, options.queues);
        for index in 0..options.queues {
            let ((started, mailbox), subsystem) = (mpsc::channel(), workers.subsystem.clone());
            let (near, deadline) = (near.clone(), options.deadline);
            place(index, NewWorker { subsystem, near, deadline, started })?;
            workers.mailboxes.all.push(mailbox.recv().map_err(|_| thread_panicked())??);
        }
        Ok(Arc::new(workers))
    }

    /// The connection that the workers use.
    pub fn subsystem(&self) -> &Subsystem {
        &self.subsystem
    }

    /// Waits until another job may be outstanding.
    pub(crate) async fn admit(&self) -> Result<Placement> {
        self.subsystem.own_session()?;
        Ok(Placement::AnyWorker(self.slots.acquire_arc().await))
    }

    /// Starts `request` on the namespace `nsid`, whose writes are kept in `order`.
    pub(crate) fn submit(
        &self,
        (nsid, order): (Nsid, &Arc<WriteOrder>),
        (request, id): (Request, Option<u64>),
        placement: Placement,
        recipient: Recipient,
    ) {
        let info = match self.check(nsid, &request) {
            Ok(info) => info,
            Err(error) => {
                drop(request);
                return recipient.tell(Err(error), None);
            }
        };
        let is_partial = request.has_partial_block(info.block_size);
        let needs_lock = info.max_compare_and_write_bytes == 0
            && !matches!(request.kind, IoKind::Reserve { .. });
        let mut job = Job::new(request, &info, placement, recipient);
        job.id = id;
        if needs_lock
            && let Some(blocks) = job.blocks_changed()
            && let Some(journal) = &self.subsystem.session().fencing.journal
        {
            // Whole blocks need a lock too, or another process's partial write could undo them.
            job.lock = journal.lock(&info, blocks, is_partial);
        }
        self.post(job, order);
    }

    /// Gives the namespace, unless the request is invalid or could undo another host's write.
    pub(crate) fn check(&self, nsid: Nsid, request: &Request) -> Result<NamespaceInfo> {
        let session = self.subsystem.own_session()?;
        if session.has_panicked() {
            return Err(thread_panicked());
        }
        let namespace = session.namespace(nsid)?;
        request.check(&namespace)?;
        if request.has_partial_block(namespace.block_size)
            && !self.can_write_partial_blocks(&namespace)
        {
            return Err(Error::Unsupported(format!(
                "the target has no compare-and-write, so a write to part of a block could undo \
                 another host's write. Write whole blocks of {} bytes, or claim the namespace. If \
                 no other host writes to it, say so with --only-writer or `Options::only_writer`",
                namespace.block_size
            )));
        }
        Ok(namespace)
    }

    /// Whether a write to part of a block is sure to undo no other host's write.
    pub fn can_write_partial_blocks(&self, namespace: &NamespaceInfo) -> bool {
        let session = self.subsystem.session();
        namespace.max_compare_and_write_bytes > 0
            || session.params.options.only_writer
            || session.claims().contains_key(&Nsid(namespace.id))
    }

    fn post(&self, mut job: Job, order: &Arc<WriteOrder>) {
        job.permit = job.blocks_changed().map(|bytes| order.enqueue(bytes));
        let all = &self.mailboxes.all;
        let mailbox = match job.placement {
            Placement::AnyWorker(_) => all.iter().min_by_key(|it| it.load().max(BUSY_LOAD - 1)),
            Placement::Worker(index) => all.get(index),
        };
        mailbox.expect("there is such a worker").post(Message::Start(job));
    }

    /// Sends no more of the jobs with this ID. Each fails once none of its commands is in flight.
    /// A queue that has not answered them after `grace` is closed.
    pub(crate) fn cancel(&self, id: u64, grace: Option<Duration>) {
        self.post_to_all(|| Message::Cancel(id, grace));
    }

    fn post_to_all(&self, message: impl Fn() -> Message) {
        if !self.mailboxes.is_inherited() {
            self.mailboxes.all.iter().for_each(|mailbox| mailbox.post(message()));
        }
    }

    /// Disconnects, and fails every job, now and later, with [`Error::Closed`].
    pub fn close(&self) {
        self.start_closing();
        self.subsystem.close();
    }

    /// The same, but does not wait for the target.
    pub fn start_closing(&self) {
        self.post_to_all(|| Message::Close);
        _ = self.subsystem.own_session().map(|session| session.close());
    }
}

impl Drop for Mailboxes {
    fn drop(&mut self) {
        self.all.iter().for_each(|mailbox| mailbox.post(Message::Drain));
    }
}

/// The cores that this thread may use on the NUMA nodes of the paths' NICs, if there are `wanted`.
fn cores_near_the_paths(subsystem: &Subsystem, wanted: usize) -> Option<BTreeSet<usize>> {
    let (allowed, mut near) = (cores::allowed().ok()?, BTreeSet::new());
    for route in &subsystem.session().snapshot().routes {
        near.extend(numa::cores_towards(route.association.endpoint.socket)?.intersection(&allowed));
    }
    (near.len() >= wanted).then_some(near)
}

#[cfg(test)]
#[path = "../../../../tests/all/target.rs"]
mod target;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::Host;

    /// Our target always has Write Zeroes, so the job is told otherwise.
    #[test]
    fn zeroes_are_sent_as_data_to_a_target_without_write_zeroes() {
        let (target, options) =
            (target::Target::new(), Options::new().host(Host::from_id([1; 16])));
        let (subsystem, id) =
            Subsystem::locate(&[target.url(1).parse().unwrap()], &options).unwrap();
        let info = NamespaceInfo { can_write_zeroes: false, ..subsystem.namespace(id).unwrap() };
        let workers = Workers::start(subsystem, &options).unwrap();
        let mut expected = vec![0xff; info.size_bytes as usize];
        target.drive().memory.write(0, &expected);

        let request = Request::write_zeroes(100, 3 << 20, true);
        let (done, ended) = mpsc::channel();
        let done = Recipient::Callback(Box::new(move |reply| _ = done.send(reply.map(drop))));
        workers.post(Job::new(request, &info, Placement::Worker(0), done), &Arc::default());
        ended.recv().unwrap().unwrap();
        expected[100..][..3 << 20].fill(0);
        assert!(target.drive().contents() == expected);
    }
}

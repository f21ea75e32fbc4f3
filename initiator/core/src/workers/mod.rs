//! The threads behind the async API, the blocking API and the FUSE mount.
//!
//! A caller checks its [`Request`], takes its place in the namespace's [`WriteOrder`], and posts a
//! job to a worker. The worker owns a polled queue: it cuts the job into whole-block pieces, runs
//! them in parallel, and calls back. The job owns all of its data, so the caller may go away.

mod answer;
mod job;
mod order;
mod patch;
mod request;
mod worker;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;

use async_lock::{Semaphore, SemaphoreGuardArc};
use farblock_fabric::{cores, numa};

pub(crate) use self::answer::Answer;
pub(crate) use self::job::Done;
use self::job::Job;
pub use self::job::{MAX_CHILD_IO_BYTES, Reply};
pub(crate) use self::order::WriteOrder;
pub use self::request::Request;
use self::worker::{Mailbox, Message, Worker};
use crate::polled::Subsystem;
use crate::{Error, Namespace, NamespaceInfo, Options};

/// How many jobs may be outstanding for each worker. Callers wait for room beyond that.
const JOBS_PER_WORKER: usize = 1024;

/// The load at which a worker gets help. Below it, one that is awake beats one that must be woken.
const BUSY: usize = 16;

/// The workers of one subsystem. On drop they finish their jobs, and end.
pub struct Workers {
    /// Dropped first, so that it is never the last clone, whose drop waits for the target.
    pub(crate) subsystem: Subsystem,
    mailboxes: Mailboxes,
    room: Arc<Semaphore>,
}

struct Mailboxes(Vec<Arc<Mailbox>>);

impl Workers {
    /// Starts [`Options::queues`] threads.
    pub fn start(subsystem: Subsystem, options: &Options) -> Result<Arc<Self>, Error> {
        let room = Arc::new(Semaphore::new(JOBS_PER_WORKER.saturating_mul(options.queues)));
        let mut workers = Self { subsystem, mailboxes: Mailboxes(Vec::new()), room };
        let near = cores_near_the_paths(&workers.subsystem, options.queues);
        for index in 0..options.queues {
            let (subsystem, (started, mailbox)) = (workers.subsystem.clone(), mpsc::channel());
            let (near, deadline) = (near.clone(), options.deadline);
            spawn(&format!("farblock-io-{index}"), move || {
                // A worker that stays where it was is only slower.
                near.into_iter().for_each(|near| _ = cores::pin(near));
                match subsystem.queue() {
                    Ok(queue) => {
                        let worker = Worker::new(queue.confirming(), deadline);
                        _ = started.send(Ok(worker.mailbox()));
                        worker.run();
                    }
                    Err(error) => _ = started.send(Err(error)),
                }
            })?;
            workers.mailboxes.0.push(mailbox.recv().map_err(|_| lost_thread())??);
        }
        Ok(Arc::new(workers))
    }

    /// The connection that the workers use.
    pub fn subsystem(&self) -> &Subsystem {
        &self.subsystem
    }

    /// A handle to one of the subsystem's namespaces.
    pub fn namespace(self: &Arc<Self>, nsid: u32) -> Result<Namespace, Error> {
        Namespace::open(self.clone(), nsid)
    }

    /// Waits until another job may be submitted.
    pub(crate) async fn room(&self) -> SemaphoreGuardArc {
        self.room.acquire_arc().await
    }

    /// Starts `request` on the namespace `nsid`, whose order is `order`.
    pub(crate) fn submit(
        &self,
        room: SemaphoreGuardArc,
        (nsid, order): (u32, &Arc<WriteOrder>),
        request: Request,
        done: Done,
    ) {
        let namespace = self.subsystem.namespace(nsid);
        let (bytes, info) = match namespace.and_then(|it| Ok((self.check(&request, &it)?, it))) {
            Ok(checked) => checked,
            Err(error) => return done.tell(Err(error), None),
        };
        let is_partial = request.has_partial_block(info.block_size);
        let needs_lock =
            info.max_compare_and_write_bytes == 0 && !matches!(request, Request::Reserve(_));
        let mut job = Job::new(request, bytes, &info, room, done);
        if needs_lock
            && let Some(blocks) = job.blocks_changed()
            && let Some(journal) = &self.subsystem.session().journal
        {
            // Whole blocks need a lock too, or another process's partial write could undo them.
            job.lock = journal.lock(&info, blocks, is_partial);
        }
        self.post(job, order);
    }

    /// The bytes concerned, unless the request is invalid or could undo another host's write.
    fn check(&self, request: &Request, namespace: &NamespaceInfo) -> Result<Range<u64>, Error> {
        let (bytes, session) = (request.check(namespace)?, self.subsystem.session());
        if namespace.max_compare_and_write_bytes == 0
            && request.has_partial_block(namespace.block_size)
            && !session.terms.options.only_writer
            && !session.is_claimed(namespace.id)
        {
            return Err(Error::Unsupported(format!(
                "the target has no compare-and-write, so a write to part of a block could undo \
                 another host's write. Write whole blocks of {} bytes, or claim the namespace. If \
                 no other host writes to it, say so with --only-writer or `Options::only_writer`",
                namespace.block_size
            )));
        }
        Ok(bytes)
    }

    fn post(&self, mut job: Job, order: &Arc<WriteOrder>) {
        job.claim = job.blocks_changed().map(|bytes| order.claim(bytes));
        let mailbox = self.mailboxes.0.iter().min_by_key(|mailbox| mailbox.load().max(BUSY - 1));
        mailbox.expect("there is at least one worker").post(Message::Start(job));
    }

    /// Sends no more of the job with this ID, which fails once none of its commands is in flight.
    pub(crate) fn cancel(&self, id: u64) {
        self.mailboxes.0.iter().for_each(|mailbox| mailbox.post(Message::Cancel(id)));
    }

    /// Fails every job, now and later, with [`Error::Closed`].
    pub fn close(&self) {
        self.mailboxes.0.iter().for_each(|mailbox| mailbox.post(Message::Close));
        self.subsystem.close();
    }
}

impl Drop for Mailboxes {
    fn drop(&mut self) {
        self.0.iter().for_each(|mailbox| mailbox.post(Message::Retire));
    }
}

/// The cores that this thread may use on the NUMA nodes of the paths' NICs, if there are `wanted`.
fn cores_near_the_paths(subsystem: &Subsystem, wanted: usize) -> Option<BTreeSet<usize>> {
    let (allowed, mut near) = (cores::allowed().ok()?, BTreeSet::new());
    for endpoint in subsystem.endpoints() {
        near.extend(numa::cores_towards(endpoint.socket)?.intersection(&allowed));
    }
    (near.len() >= wanted).then_some(near)
}

/// Starts a detached thread.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop).map_err(|error| {
        Error::System(format!(
            "cannot start a thread: {error}. Use fewer queues, or raise the limit on processes"
        ))
    })
}

pub(crate) fn lost_thread() -> Error {
    Error::System("one of Farblock's threads panicked. Please report this as a bug".into())
}

/// Locks a mutex whose holders leave it whole even if they panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
#[path = "../../../tests/all/target.rs"]
mod target;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Host;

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

        let request = Request::WriteZeroes { offset: 100, length: 3 << 20, deallocate: true };
        let (bytes, room) =
            (request.check(&info).unwrap(), futures_lite::future::block_on(workers.room()));
        let (done, ended) = mpsc::channel();
        let done = Done::Callback(None, Box::new(move |reply| _ = done.send(reply.map(drop))));
        workers.post(Job::new(request, bytes, &info, room, done), &Arc::default());
        ended.recv().unwrap().unwrap();
        expected[100..][..3 << 20].fill(0);
        assert!(target.drive().contents() == expected);
    }
}

//! The requests that await a reply, tracked so that their callers can be killed.
//!
//! Once a request has been read from the kernel, its caller cannot die until the reply comes, and
//! with the target gone that may be never. FUSE_INTERRUPT does not help: it comes for any signal,
//! only once, and not for asynchronous I/O. So a thread checks the callers of overdue requests, and
//! fails the requests of those that are dying.
//!
//! A write is cancelled instead, and answered when it has ended. So once its caller is gone, it is
//! either over or in the journal, and cannot land on what any process writes next.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, mem, thread};

use farblock_core::Error;
use farblock_core::frontend::{self, Reply, lock};
use procfs::FromRead;
use procfs::process::{Stat, Status};
use rustix::io::Errno;
use slab::Slab;
use zerocopy::IntoBytes;

use crate::abi::WriteOut;
use crate::device::Device;
use crate::file::File;

const CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// The handle on which a request that needs the target is answered.
pub struct Responder {
    pub device: Arc<Device>,
    pub unique: u64,
    /// For a write, the number of bytes to report.
    pub written: Option<u32>,
}

impl Responder {
    pub fn send(self, outcome: Result<Reply<'_>, Errno>) {
        let written = self.written.map(|size| WriteOut { size, padding: 0 });
        let body = match (&outcome, &written) {
            (Err(errno), _) => Err(*errno),
            (Ok(_), Some(written)) => Ok(written.as_bytes()),
            (Ok(reply), None) => Ok(&*reply.data),
        };
        self.device.reply(self.unique, body);
    }
}

#[derive(Default)]
pub struct PendingRequests(Mutex<State>);

#[derive(Default)]
struct State {
    requests: Slab<PendingRequest>,
    last_id: u64,
    is_closed: bool,
}

struct PendingRequest {
    /// The calling thread, unless the kernel made the request itself.
    thread: Option<u32>,
    /// The request was already pending at the last check.
    is_overdue: bool,
    /// `None` once the request has been failed for a dying caller.
    responder: Option<Responder>,
    /// For a write, its file and the ID by which to cancel it.
    write: Option<(Arc<File>, u64)>,
}

impl PendingRequests {
    pub fn start() -> Result<Arc<Self>, Error> {
        let pending = Arc::<Self>::default();
        let watched = Arc::downgrade(&pending);
        frontend::spawn("farblock-watch", move || {
            while watched.upgrade().map(|pending| pending.abort_for_dying_callers()).is_some() {
                thread::sleep(CHECK_INTERVAL);
            }
        })?;
        Ok(pending)
    }

    /// Adds a request, and returns its key and its job's ID. It fails after [`Self::close`].
    pub fn insert(
        &self,
        thread: Option<u32>,
        responder: Responder,
        written: Option<Arc<File>>,
    ) -> Result<(usize, u64), Errno> {
        let mut state = lock(&self.0);
        if state.is_closed {
            return Err(Errno::NOTCONN);
        }
        state.last_id += 1;
        let (id, responder) = (state.last_id, Some(responder));
        let write = written.map(|file| (file, id));
        let request = PendingRequest { thread, is_overdue: false, responder, write };
        Ok((state.requests.insert(request), id))
    }

    pub fn complete(&self, key: usize, outcome: Result<Reply<'_>, Errno>) {
        let request = lock(&self.0).requests.remove(key);
        if let Some(responder) = request.responder {
            responder.send(outcome);
        }
    }

    pub fn close(&self) {
        lock(&self.0).is_closed = true;
    }

    fn abort_for_dying_callers(&self) {
        let mut threads = HashSet::new();
        for (_, request) in &mut lock(&self.0).requests {
            if mem::replace(&mut request.is_overdue, true) && request.responder.is_some() {
                threads.extend(request.thread);
            }
        }
        threads.retain(|&thread| is_dying(thread).unwrap_or(false));
        if threads.is_empty() {
            return;
        }
        let mut aborted = Vec::new();
        for (_, request) in &mut lock(&self.0).requests {
            match &request.write {
                _ if request.thread.is_none_or(|thread| !threads.contains(&thread)) => {}
                Some((file, id)) => frontend::cancel(&file.namespace, *id),
                None => aborted.extend(request.responder.take()),
            }
        }
        aborted.into_iter().for_each(|responder| responder.send(Err(Errno::INTR)));
    }
}

/// Whether the thread has a fatal signal, which Linux marks as a pending SIGKILL, or is the last of
/// an exiting process, which waits there for its asynchronous I/O.
fn is_dying(thread: u32) -> Option<bool> {
    // The thread's name need not be UTF-8, and `Status` insists on that.
    let text = fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = Status::from_read(String::from_utf8_lossy(&text).as_bytes()).ok()?;
    let is_killed = (status.sigpnd | status.shdpnd) & 1 << (libc::SIGKILL - 1) != 0;
    let flags = || Stat::from_file(format!("/proc/{thread}/stat")).ok().map(|stat| stat.flags);
    Some(is_killed || status.threads == 1 && flags()? & libc::PF_EXITING as u32 != 0)
}

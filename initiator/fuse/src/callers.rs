//! The processes that wait for a reply, so that those that are killed can be let go.
//!
//! Once a request has been read from the kernel, its caller cannot die until the reply comes, and
//! with the target gone that may be never. The kernel's interrupts don't help: they come for any
//! signal, only once, and not for asynchronous I/O. So a thread looks at the callers of requests
//! that are late, and answers for those that are dying.
//!
//! A write is cancelled instead, and answered when it has ended. So once its caller is gone, it is
//! either over or in the journal, and cannot land on what any process writes next.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, mem, thread};

use fuser::{Errno, ReplyData, ReplyEmpty, ReplyWrite};
use slab::Slab;

use super::files::File;
use farblock_core::Error;
use farblock_core::frontend::{self, Reply, lock};

/// How often late requests are looked at.
const PERIOD: Duration = Duration::from_millis(200);

/// The means to answer a request that needs the target.
pub(super) enum Answer {
    Data(ReplyData),
    Written(ReplyWrite, u32),
    Empty(ReplyEmpty),
}

impl Answer {
    pub fn send(self, outcome: Result<Reply<'_>, Errno>) {
        match (self, outcome) {
            (Self::Data(answer), Ok(reply)) => answer.data(&reply.data),
            (Self::Written(answer, bytes), Ok(_)) => answer.written(bytes),
            (Self::Empty(answer), Ok(_)) => answer.ok(),
            (Self::Data(answer), Err(errno)) => answer.error(errno),
            (Self::Written(answer, _), Err(errno)) => answer.error(errno),
            (Self::Empty(answer), Err(errno)) => answer.error(errno),
        }
    }
}

#[derive(Default)]
pub(super) struct Callers(Mutex<State>);

#[derive(Default)]
struct State {
    waiting: Slab<Caller>,
    /// How many callers there have been.
    admitted: u64,
    refusing: bool,
}

struct Caller {
    /// The thread that made the request, unless the kernel made it.
    thread: Option<u32>,
    /// It was already waiting at the last look.
    late: bool,
    answer: Option<Answer>,
    /// The file that it changes, and the ID of that job.
    write: Option<(Arc<File>, u64)>,
}

impl Callers {
    pub fn start() -> Result<Arc<Self>, Error> {
        let callers = Arc::<Self>::default();
        let watched = Arc::downgrade(&callers);
        frontend::spawn("farblock-watch", move || {
            while watched.upgrade().map(|callers| callers.release_the_dying()).is_some() {
                thread::sleep(PERIOD);
            }
        })?;
        Ok(callers)
    }

    /// Keeps `answer`, or answers at once if the mount is ending. Gives its key and its job's ID.
    pub fn admit(
        &self,
        thread: Option<u32>,
        answer: Answer,
        changed: Option<Arc<File>>,
    ) -> Option<(usize, u64)> {
        let mut state = lock(&self.0);
        if state.refusing {
            drop(state);
            answer.send(Err(Errno::ENOTCONN));
            return None;
        }
        state.admitted += 1;
        let id = state.admitted;
        let write = changed.map(|file| (file, id));
        Some((
            state.waiting.insert(Caller { thread, late: false, answer: Some(answer), write }),
            id,
        ))
    }

    pub fn answer(&self, key: usize, outcome: Result<Reply<'_>, Errno>) {
        let caller = lock(&self.0).waiting.remove(key);
        if let Some(answer) = caller.answer {
            answer.send(outcome);
        }
    }

    pub fn refuse_more(&self) {
        lock(&self.0).refusing = true;
    }

    fn release_the_dying(&self) {
        let mut late = HashSet::new();
        for (_, caller) in &mut lock(&self.0).waiting {
            if mem::replace(&mut caller.late, true) && caller.answer.is_some() {
                late.extend(caller.thread);
            }
        }
        late.retain(|&thread| is_dying(thread).unwrap_or(false));
        if late.is_empty() {
            return;
        }
        let mut answers = Vec::new();
        for (_, caller) in &mut lock(&self.0).waiting {
            match &caller.write {
                _ if caller.thread.is_none_or(|thread| !late.contains(&thread)) => {}
                Some((file, id)) => frontend::cancel(&file.namespace, *id),
                None => answers.extend(caller.answer.take()),
            }
        }
        answers.into_iter().for_each(|answer| answer.send(Err(Errno::EINTR)));
    }
}

/// Whether the thread has a fatal signal, which Linux marks as a pending SIGKILL, or is the last of
/// a process that is exiting, which waits there for its asynchronous I/O.
fn is_dying(thread: u32) -> Option<bool> {
    let status = fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let has_kill = |name| {
        let signals = field(name).and_then(|mask| u64::from_str_radix(mask, 16).ok());
        signals.is_some_and(|signals| signals & 1 << (libc::SIGKILL - 1) != 0)
    };
    if has_kill("SigPnd:") || has_kill("ShdPnd:") {
        return Some(true);
    }
    let stat = fs::read(format!("/proc/{thread}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let flags: i64 = stat.rsplit_once(')')?.1.split_whitespace().nth(6)?.parse().ok()?;
    Some(flags & i64::from(libc::PF_EXITING) != 0 && field("Threads:")? == "1")
}

//! The threads that serve a mount, whose number does not depend on that of its subsystems.
//!
//! Each I/O thread has one worker of every subsystem. It reads a request from the kernel, runs it on
//! its own worker and sends the reply, so no request passes from one thread to another. One more
//! thread keeps all subsystems' paths alive.

use std::sync::Arc;

use farblock_core::frontend::{
    self, AdminThread, NewWorker, PollSet, SharedThread, Worker, Workers,
};
use farblock_core::polled::Subsystem;
use farblock_core::{Error, Options};
use farblock_fabric::{Spin, Timestamp};

use crate::device::{REQUEST_BYTES, Received};
use crate::filesystem::Filesystem;

/// How many requests a thread reads before it sends them on, and how much of their data.
const BATCH_REQUESTS: usize = 32;
const BATCH_BYTES: usize = 1 << 20;

enum Message {
    Adopt(NewWorker),
    Serve(Arc<Filesystem>),
}

/// The way to each thread. A thread ends once this and its subsystems are gone.
pub struct Threads {
    pub admin: AdminThread,
    io: Vec<SharedThread<Message>>,
}

impl Threads {
    /// Starts the admin thread, and an I/O thread for each of [`Options::queues`].
    pub fn start(options: &Options) -> Result<Arc<Self>, Error> {
        let start = |index| {
            SharedThread::start(&format!("farblock-io-{index}"), move |workers| {
                Thread { index, workers, filesystem: None, request: vec![0; REQUEST_BYTES] }.run();
            })
        };
        let io = (0..frontend::queues(options)).map(start).collect::<Result<_, _>>()?;
        Ok(Arc::new(Self { admin: AdminThread::start()?, io }))
    }

    /// Gives each I/O thread a worker of `subsystem`.
    pub fn adopt(&self, subsystem: Subsystem, options: &Options) -> Result<Arc<Workers>, Error> {
        Workers::start_with(subsystem, options, |index, new| {
            self.io[index].send(Message::Adopt(new));
            Ok(())
        })
    }

    pub fn serve(&self, filesystem: &Arc<Filesystem>) {
        self.io.iter().for_each(|thread| thread.send(Message::Serve(filesystem.clone())));
    }
}

struct Thread {
    index: usize,
    workers: PollSet<Worker, Message>,
    filesystem: Option<Arc<Filesystem>>,
    request: Vec<u8>,
}

impl Thread {
    fn run(mut self) {
        let (mut spin, mut idle_since, mut has_slept) = (Spin::default(), Timestamp::now(), false);
        while !self.workers.is_finished() || self.filesystem.is_some() {
            has_slept |= self.workers.is_asleep();
            let has_requests = self.workers.wait() && self.read_requests();
            self.read_inbox();
            let now = Timestamp::now();
            let spins = has_requests || spin.goes_on(now, idle_since);
            // With one subsystem busy, the others need not wait for the thread to be idle.
            let is_busy = self.workers.poll(now, |it, is_alone| it.poll(!spins || !is_alone));
            if is_busy || has_requests {
                if std::mem::take(&mut has_slept) {
                    spin.woke_after(now.since(idle_since));
                }
                idle_since = Timestamp::now();
            } else if spins {
                spin.pause(now, now.since(idle_since));
            }
        }
    }

    fn read_inbox(&mut self) {
        match self.workers.message() {
            Some(Message::Adopt(new)) => {
                if let Some(worker) = new.build(|it| self.workers.watch_next(it.notifier())) {
                    self.workers.insert(worker);
                }
            }
            Some(Message::Serve(filesystem)) => match self.workers.watch_device(&filesystem.device)
            {
                Ok(()) => self.filesystem = Some(filesystem),
                Err(error) => tracing::error!("{error}"),
            },
            None => {}
        }
    }

    /// True if the kernel had any.
    fn read_requests(&mut self) -> bool {
        let Some(filesystem) = &self.filesystem else { return false };
        let (mut count, mut bytes) = (0, 0);
        while count < BATCH_REQUESTS && bytes < BATCH_BYTES {
            match filesystem.device.receive(&mut self.request) {
                Received::Request(header, body) => {
                    filesystem.serve(self.index, &header, body);
                    (count, bytes) = (count + 1, bytes + body.len());
                }
                Received::Nothing => break,
                Received::Ended => {
                    self.workers.unwatch_device(&filesystem.device);
                    self.filesystem = None;
                    break;
                }
            }
        }
        count > 0
    }
}

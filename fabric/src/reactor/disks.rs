//! Block I/O through the ring: the media, and when each operation goes to the kernel.
//!
//! An NVMe drive may be read and written by passthrough. What fails that way is tried once more
//! through the block device, which knows which errors pass and has other paths.
//!
//! A file that goes through the page cache needs more care. The kernel tells each open file of a
//! failed write-back once, in whichever sync comes first, and then forgets the data. So each reactor
//! syncs through a file of its own, one sync at a time, and fails every sync after a failed one.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::{io, mem};

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;

use super::Reactor;
use super::operation::{Running, Step, on_memory};
use super::passthrough::check_kernel;
use super::ring::{Label, Reaped, Source};
use crate::io::{DiskId, DiskOperation, Disks, Event, TOO_LATE};
use crate::{Disk, Medium, Passthrough, Timestamp};

/// How many operations that hold a kernel thread may run at once on one medium.
const SLOW_OPERATIONS: usize = 8;

/// What a reactor knows of a medium that is not open with O_DIRECT.
pub(super) struct Cached {
    /// `None` if it cannot be opened again, as without /proc.
    pub own_file: Option<File>,
    sync_error: Option<Errno>,
}

impl Cached {
    fn of(medium: &Medium) -> Option<Self> {
        let (Medium::Device(disk) | Medium::File(disk)) = medium else { return None };
        (!fcntl_getfl(disk).is_ok_and(|flags| flags.contains(OFlags::DIRECT))).then(|| Self {
            own_file: File::open(format!("/proc/self/fd/{}", disk.as_fd().as_raw_fd())).ok(),
            sync_error: None,
        })
    }
}

/// One medium's operations of one kind.
#[derive(Default)]
struct Lane {
    room: usize,
    waiting: VecDeque<usize>,
}

pub(super) struct Attached {
    pub medium: Medium,
    pub cached: Option<Cached>,
    passthrough: Option<Arc<Passthrough>>,
    fallbacks: u64,
    /// The ring's number for the medium, if it keeps that open.
    kept: Option<usize>,
    /// For transfers, and for slow operations.
    lanes: [Lane; 2],
    /// It stays until it is detached and has no operations, since the kernel uses it for them.
    operations: usize,
    detached: bool,
}

fn bypassed(error: io::Error) {
    tracing::warn!("cannot use NVMe passthrough, so the block device serves instead: {error}");
}

impl Disks for Reactor {
    fn attach(&mut self, medium: &Medium) -> DiskId {
        let (cached, medium) = (Cached::of(medium), medium.clone());
        let (kept, passthrough) = match &medium {
            // A command keeps only the character device open, and can outlive this process. The
            // ring outlives the command, so the ring must keep the block device's claim.
            Medium::Device(disk @ Disk { passthrough: Some(passthrough), .. }) => {
                let kept = check_kernel()
                    .and_then(|()| self.ring.keep_open(disk.as_fd()))
                    .map_err(bypassed)
                    .ok();
                (kept, kept.map(|_| passthrough.clone()))
            }
            _ => (None, None),
        };
        let slow = if cached.is_some() { 1 } else { SLOW_OPERATIONS };
        let lanes = [self.transfers_at_once, slow].map(|room| Lane { room, ..Lane::default() });
        DiskId(self.disks.insert(Attached {
            medium,
            cached,
            passthrough,
            fallbacks: 0,
            kept,
            lanes,
            operations: 0,
            detached: false,
        }))
    }

    fn start_before(
        &mut self,
        DiskId(disk): DiskId,
        operation: DiskOperation,
        token: u64,
        deadline: Timestamp,
    ) {
        let attached = &mut self.disks[disk];
        let mut running = Running::new(operation, (disk, &attached.medium), token, deadline);
        if let Medium::Memory(memory) = &attached.medium
            && !on_memory(memory, &mut running)
        {
            let buffer = running.buffer;
            return self.events.push_back(Event::Disk { token, result: Ok(()), buffer });
        }
        attached.operations += 1;
        let index = self.running.insert(running);
        self.enter_lane(index);
    }

    fn detach(&mut self, DiskId(disk): DiskId) {
        self.disks[disk].detached = true;
        self.remove_if_unused(disk);
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        if !self.running.is_empty() {
            // A disk may still use this memory, however long after the ring is closed.
            let (running, disks) = (mem::take(&mut self.running), mem::take(&mut self.disks));
            mem::forget((running, disks, self.zeroes.clone()));
        }
    }
}

impl Reactor {
    fn remove_if_unused(&mut self, disk: usize) {
        if let Attached { operations: 0, detached: true, .. } = self.disks[disk]
            && let Some(kept) = self.disks.remove(disk).kept
        {
            self.ring.let_go(kept);
        }
    }

    fn enter_lane(&mut self, index: usize) {
        let Running { disk, step, .. } = self.running[index];
        let lane = &mut self.disks[disk].lanes[usize::from(step.is_slow())];
        if lane.room == 0 {
            lane.waiting.push_back(index);
        } else {
            lane.room -= 1;
            self.unsent.push_back(index);
        }
    }

    fn leave_lane(&mut self, index: usize) {
        let Running { disk, step, .. } = self.running[index];
        let lane = &mut self.disks[disk].lanes[usize::from(step.is_slow())];
        match lane.waiting.pop_front() {
            Some(next) => self.unsent.push_back(next),
            None => lane.room += 1,
        }
    }

    /// Gives the ring an entry for each operation that needs one. The caller submits them at once,
    /// so that next to no time passes between a deadline's check and the kernel.
    pub(super) fn send_operations(&mut self) {
        let mut now = None;
        while let Some(index) = self.unsent.pop_front() {
            if self.ring.is_full() {
                self.ring.submit();
                now = None;
            }
            let running = &mut self.running[index];
            let attached = &self.disks[running.disk];
            if running.step.needs_call() && !self.calls.enter(index) {
                continue;
            }
            if running.step.changes_blocks() && running.call.is_none() {
                let started = if *now.get_or_insert_with(Timestamp::now) >= running.deadline {
                    Err(TOO_LATE)
                } else {
                    running.start_call(&attached.medium).map_err(|_| Errno::AGAIN)
                };
                if started.is_err() {
                    self.finish(index, started);
                    continue;
                }
            }
            let entry = if let Some(passthrough) = &attached.passthrough
                && !running.passing_failed
                && let Some(transfer) = running.transfer(&self.fixed)
                && passthrough.can_move(&transfer)
            {
                running.passing = Some(passthrough.portion(transfer.bytes));
                passthrough.entry(transfer)
            } else {
                running.entry(attached, &self.fixed, &self.zeroes).into()
            };
            // SAFETY: `self.running` keeps the buffer, and `self.disks` the medium, until the
            // completion. A reactor that is dropped before then leaks them, and `self.zeroes`.
            unsafe { self.ring.push(entry, Label(Source::Disk, index)) }
        }
    }

    pub(super) fn disk_completed(&mut self, Reaped { label: Label(_, index), result, .. }: Reaped) {
        let running = &mut self.running[index];
        let attached = &mut self.disks[running.disk];
        let ended = match (running.passing.take(), result) {
            (None, _) => running.advance(result),
            (Some(bytes), 0) => running.advance(bytes as i32),
            (Some(_), _) => {
                let refusals = [libc::EACCES, libc::EPERM, libc::ENOTTY, libc::EOPNOTSUPP];
                if refusals.contains(&-result) && attached.passthrough.take().is_some() {
                    bypassed(io::Error::from_raw_os_error(-result));
                }
                attached.fallbacks += 1;
                if attached.fallbacks.is_power_of_two() && attached.passthrough.is_some() {
                    let count = attached.fallbacks;
                    tracing::warn!(
                        "NVMe passthrough failed with {result}, {count} so far. The block device is tried instead"
                    );
                }
                running.passing_failed = true;
                None
            }
        };
        match (ended, running.step, &mut attached.cached) {
            (None, ..) => self.unsent.push_back(index),
            (Some(Ok(())), Step::Write { durable: true }, Some(_)) => {
                self.leave_lane(index);
                self.running[index].step = Step::Sync;
                self.enter_lane(index);
            }
            (Some(result), Step::Sync, Some(Cached { sync_error, .. })) => {
                *sync_error = sync_error.or(result.err());
                let result = sync_error.map_or(Ok(()), Err);
                self.finish(index, result);
            }
            (Some(result), ..) => self.finish(index, result),
        }
    }

    fn finish(&mut self, index: usize, result: Result<(), Errno>) {
        self.leave_lane(index);
        if let Some(next) = self.calls.leave(index) {
            self.unsent.push_back(next);
        }
        let Running { disk, token, buffer, .. } = self.running.remove(index);
        self.disks[disk].operations -= 1;
        self.remove_if_unused(disk);
        self.events.push_back(Event::Disk { token, result, buffer });
    }
}

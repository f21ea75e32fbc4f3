//! The books that workers report to, and from which each host gets its window.
//!
//! Hosts that use one drive compete for that, and have a [`Search`] of their own. Hosts that have a
//! drive to themselves can compete only for the cores, and share one more.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use farblock_fabric::Timestamp;

use super::search::Search;

/// How often windows are decided.
const PERIOD: Duration = Duration::from_millis(8);

/// A flow that has any load reports at least at each of its worker's ticks.
const FORGOTTEN_AFTER: Duration = Duration::from_millis(600);

/// A flow that has been quiet for this long gets no part of its host's window.
const QUIET_AFTER: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FlowId {
    pub drive: u64,
    pub host: u64,
    pub worker: usize,
}

/// The weight that was finished in some span, the most that was under way at once, and
/// whether the window was ever full.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub done: u64,
    pub peak: u64,
    pub was_held: bool,
}

#[derive(Default)]
pub(crate) struct Arbiter(Mutex<Books>);

#[derive(Default)]
pub(super) struct Books {
    flows: BTreeMap<FlowId, Entry>,
    /// By the drive, if it is shared.
    searches: BTreeMap<Option<u64>, Search>,
    decide_at: Timestamp,
}

struct Entry {
    usage: Usage,
    seen: Timestamp,
    window: u64,
}

impl Arbiter {
    /// `None` while another worker has the books, since no worker waits for another.
    pub(super) fn try_open(&self, now: Timestamp) -> Option<MutexGuard<'_, Books>> {
        let mut books = self.0.try_lock().ok()?;
        if now >= books.decide_at {
            books.decide_at = now + PERIOD;
            books.decide(now);
        }
        Some(books)
    }
}

impl Books {
    /// Gives the flow's window.
    pub(super) fn enter(&mut self, id: FlowId, usage: Usage, now: Timestamp) -> u64 {
        let new = Entry { usage: Usage::default(), seen: now, window: u64::MAX };
        let entry = self.flows.entry(id).or_insert(new);
        entry.usage.done += usage.done;
        entry.usage.was_held |= usage.was_held;
        (entry.usage.peak, entry.seen) = (entry.usage.peak.max(usage.peak), now);
        entry.window
    }

    fn decide(&mut self, now: Timestamp) {
        self.flows.retain(|_, entry| now < entry.seen + FORGOTTEN_AFTER);
        let first = self.flows.keys().next().map(|id| id.host);
        if self.flows.keys().all(|id| Some(id.host) == first) {
            self.searches.clear();
            for entry in self.flows.values_mut() {
                (entry.usage, entry.window) = (Usage::default(), u64::MAX);
            }
            return;
        }
        let mut flows = Vec::from_iter(&mut self.flows);
        let mut groups = BTreeMap::<_, BTreeMap<u64, Vec<&mut Entry>>>::new();
        for drive in flows.chunk_by_mut(|a, b| a.0.drive == b.0.drive) {
            let (first, last) = (drive[0].0, drive[drive.len() - 1].0);
            let hosts = groups.entry((first.host != last.host).then_some(first.drive)).or_default();
            drive.iter_mut().for_each(|(id, entry)| hosts.entry(id.host).or_default().push(entry));
        }
        self.searches.retain(|group, _| groups.contains_key(group));
        for (group, mut hosts) in groups {
            let usages = hosts.iter_mut().map(|(&host, entries)| {
                let own = entries.iter_mut().map(|entry| std::mem::take(&mut entry.usage));
                let add = |a: Usage, b: Usage| Usage {
                    done: a.done + b.done,
                    peak: a.peak + b.peak,
                    was_held: a.was_held || b.was_held,
                };
                (host, own.fold(Usage::default(), add))
            });
            let search = self.searches.entry(group).or_insert_with(|| Search::new(now));
            search.observe(usages, now);
            for (host, entries) in hosts {
                let busy = entries.iter().filter(|entry| now < entry.seen + QUIET_AFTER).count();
                let part =
                    search.window(host).map_or(u64::MAX, |window| window / busy.max(1) as u64);
                entries.into_iter().for_each(|entry| entry.window = part);
            }
        }
    }
}

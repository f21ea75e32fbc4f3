//! The rate limit on the lines from each callsite.
//!
//! The first line about a subject has an allowance apart from repeats, so a noisy host doesn't hide
//! a quiet one. A peer can invent names, so each address gets only a share of that allowance.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::line::Entry;

/// How long it takes for the allowances to be renewed.
pub const WINDOW: Duration = Duration::from_secs(10);

const MAX_FIRST_LINES: usize = 500;
const MAX_FIRST_LINES_PER_ADDRESS: usize = 50;
const MAX_REPEATS: usize = 50;
const MAX_LINES_PER_SUBJECT: usize = 10;

/// The fields that say what a line is about. A line with no fields is about its message.
const SUBJECT: [&str; 3] = ["host", "subsystem", "namespace"];

/// What has been written in this window.
#[derive(Default)]
pub struct Limiter(BTreeMap<&'static str, Callsite>);

#[derive(Default)]
struct Callsite {
    /// The number of lines, by address and subject.
    lines: HashMap<Option<IpAddr>, HashMap<u64, usize>>,
    firsts: usize,
    repeats: usize,
    /// The last line that was left out, and how many were.
    left_out: Option<(Entry, u64)>,
}

impl Limiter {
    /// Gives `entry` back if it is to be written.
    pub fn filter(&mut self, callsite: &'static str, entry: Entry) -> Option<Entry> {
        let callsite = self.0.entry(callsite).or_default();
        if callsite.allows(address(&entry), subject(&entry)) {
            return Some(entry);
        }
        callsite.left_out = Some((entry, callsite.left_out.as_ref().map_or(0, |it| it.1) + 1));
        None
    }

    /// Ends the window. Gives a summary line for each callsite that had lines dropped.
    pub fn renew(&mut self) -> impl Iterator<Item = Entry> + use<> {
        let left_out =
            mem::take(&mut self.0).into_values().filter_map(|callsite| callsite.left_out);
        left_out.map(|(mut last, count)| {
            last.message = format!("left out {count} more like this: {}", last.message);
            last.fields.push(("left_out", count.into()));
            last
        })
    }
}

impl Callsite {
    fn allows(&mut self, address: Option<IpAddr>, subject: u64) -> bool {
        let subjects = self.lines.get(&address);
        let lines = subjects.and_then(|it| it.get(&subject)).copied().unwrap_or(0);
        let has_share = subjects.map_or(0, HashMap::len) < MAX_FIRST_LINES_PER_ADDRESS;
        match lines {
            0 if has_share && self.firsts < MAX_FIRST_LINES => self.firsts += 1,
            1..MAX_LINES_PER_SUBJECT if self.repeats < MAX_REPEATS => self.repeats += 1,
            _ => return false,
        }
        self.lines.entry(address).or_default().insert(subject, lines + 1);
        true
    }
}

/// The peer's address without its port, which is new with each connection.
fn address(entry: &Entry) -> Option<IpAddr> {
    let peer = entry.field("peer")?.as_str()?;
    Some(peer.rsplit("://").next()?.parse::<SocketAddr>().ok()?.ip())
}

fn subject(entry: &Entry) -> u64 {
    let mut hasher = DefaultHasher::new();
    if entry.fields.is_empty() {
        entry.message.hash(&mut hasher);
    }
    SUBJECT.map(|name| entry.field(name)).hash(&mut hasher);
    hasher.finish()
}

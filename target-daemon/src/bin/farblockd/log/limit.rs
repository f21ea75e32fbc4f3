//! How many lines of one kind are written, where a kind is a place in the source.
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

const FIRSTS: usize = 500;
const FIRSTS_FOR_AN_ADDRESS: usize = 50;
const REPEATS: usize = 50;
const LINES_FOR_A_SUBJECT: usize = 10;

/// The fields that say what a line is about. A line with no fields is about its message.
const SUBJECT: [&str; 3] = ["host", "subsystem", "namespace"];

/// What has been written in this window.
#[derive(Default)]
pub struct Limiter(BTreeMap<&'static str, Kind>);

#[derive(Default)]
struct Kind {
    /// The number of lines, by address and subject.
    lines: HashMap<Option<IpAddr>, HashMap<u64, usize>>,
    firsts: usize,
    repeats: usize,
    /// The last line that was left out, and how many were.
    left_out: Option<(Entry, u64)>,
}

impl Limiter {
    /// Gives `entry` back if it is to be written.
    pub fn admit(&mut self, kind: &'static str, entry: Entry) -> Option<Entry> {
        let kind = self.0.entry(kind).or_default();
        if kind.allows(address(&entry), subject(&entry)) {
            return Some(entry);
        }
        kind.left_out = Some((entry, kind.left_out.as_ref().map_or(0, |it| it.1) + 1));
        None
    }

    /// Ends the window, with a line for each kind that had some left out.
    pub fn renew(&mut self) -> impl Iterator<Item = Entry> + use<> {
        let left_out = mem::take(&mut self.0).into_values().filter_map(|kind| kind.left_out);
        left_out.map(|(mut last, count)| {
            last.message = format!("left out {count} more like this: {}", last.message);
            last.fields.push(("left_out", count.into()));
            last
        })
    }
}

impl Kind {
    fn allows(&mut self, address: Option<IpAddr>, subject: u64) -> bool {
        let subjects = self.lines.get(&address);
        let lines = subjects.and_then(|it| it.get(&subject)).copied().unwrap_or(0);
        let has_share = subjects.map_or(0, HashMap::len) < FIRSTS_FOR_AN_ADDRESS;
        match lines {
            0 if has_share && self.firsts < FIRSTS => self.firsts += 1,
            1..LINES_FOR_A_SUBJECT if self.repeats < REPEATS => self.repeats += 1,
            _ => return false,
        }
        self.lines.entry(address).or_default().insert(subject, lines + 1);
        true
    }
}

/// The peer without its port, which is new with each connection.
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

//! The log on standard error, and its rate limit.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

use farblock_core::frontend::lock;
use tracing::{Event, Level};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::Registry;

/// Each callsite may write so many lines in each window.
const MAX_LINES: usize = 50;
const WINDOW: Duration = Duration::from_secs(10);

/// How long a warning counts as said, if nothing has got better meanwhile.
const REPEAT_AFTER: Duration = Duration::from_secs(600);

/// Starts logging. Long-running commands ask for timestamps.
pub fn start(with_time: bool) {
    // A log that cannot be written must not take a mount down.
    let log = tracing_subscriber::fmt().with_writer(io::stderr).log_internal_errors(false);
    log.event_format(Line { with_time, limiter: Limiter::new(Instant::now()).into() }).init();
}

struct Line {
    with_time: bool,
    limiter: Mutex<Limiter>,
}

impl<N: for<'a> FormatFields<'a> + 'static> FormatEvent<Registry, N> for Line {
    fn format_event(
        &self,
        context: &FmtContext<'_, Registry, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let (mut text, level, callsite) =
            (String::new(), *event.metadata().level(), event.metadata().name());
        context.format_fields(Writer::new(&mut text), event)?;
        let verdict = lock(&self.limiter).admit(callsite, level, &text, Instant::now());
        let Some(left_out) = verdict else { return Ok(()) };
        if self.with_time {
            SystemTime.format_time(&mut line)?;
            line.write_char(' ')?;
        }
        line.write_str(match level {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        })?;
        match left_out {
            0 => writeln!(line, "{text}"),
            _ => writeln!(line, "{text} (after {left_out} such lines that were left out)"),
        }
    }
}

struct Limiter {
    /// The warnings that have been written since the last piece of news, or since `said_at`.
    said: HashSet<String>,
    said_at: Instant,
    callsites: HashMap<&'static str, Callsite>,
}

struct Callsite {
    since: Instant,
    written: usize,
    left_out: u64,
}

impl Limiter {
    fn new(now: Instant) -> Self {
        Self { said: HashSet::new(), said_at: now, callsites: HashMap::new() }
    }

    /// If the line is to be written, gives how many of its callsite's were left out before it.
    fn admit(
        &mut self,
        callsite: &'static str,
        level: Level,
        text: &str,
        now: Instant,
    ) -> Option<u64> {
        if level > Level::WARN || now > self.said_at + REPEAT_AFTER {
            (self.said, self.said_at) = (HashSet::new(), now);
        }
        if self.said.contains(text) {
            return None;
        }
        let own = self.callsites.entry(callsite).or_insert(Callsite {
            since: now,
            written: 0,
            left_out: 0,
        });
        if now > own.since + WINDOW {
            (own.since, own.written) = (now, 0);
        }
        if own.written == MAX_LINES {
            own.left_out += 1;
            return None;
        }
        own.written += 1;
        self.said.extend((level <= Level::WARN).then(|| text.to_owned()));
        Some(mem::take(&mut own.left_out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_comes_once_until_there_is_other_news() {
        let now = Instant::now();
        let mut limiter = Limiter::new(now);
        let mut writes =
            |level, text, after| limiter.admit("here", level, text, now + after).is_some();
        let lines = ["a is down", "b is down", "a is down", "a is live", "a is down", "a is down"];
        let level = |text: &str| if text.ends_with("live") { Level::INFO } else { Level::WARN };
        let written = lines.map(|text| writes(level(text), text, Duration::ZERO));
        assert_eq!(written, [true, true, false, true, true, false]);
        assert!(writes(Level::WARN, "a is down", 2 * REPEAT_AFTER));
    }

    #[test]
    fn a_flood_is_cut_and_counted_and_hides_no_other_kind_of_line() {
        let now = Instant::now();
        let mut limiter = Limiter::new(now);
        let flood =
            (0..1000).filter_map(|it| limiter.admit("flood", Level::WARN, &it.to_string(), now));
        assert_eq!(flood.count(), 50);
        assert_eq!(limiter.admit("other", Level::WARN, "other", now), Some(0));
        assert_eq!(limiter.admit("flood", Level::WARN, "later", now + 2 * WINDOW), Some(950));
    }
}

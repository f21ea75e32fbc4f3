//! The log: one line on standard error for each event, as plain text or JSON.
//!
//! What the libraries say, a peer or a drive can cause at any rate, so it passes a [`limit`] and
//! never waits for the [`sink`]. What the daemon itself says is never limited.

mod limit;
mod line;
mod sink;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};
use std::{env, io, panic};

use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span, warn};

use line::{Entry, Style};
use sink::Sink;

const LEVEL_VARIABLE: &str = "FARBLOCK_LOG";
const FORMAT_VARIABLE: &str = "FARBLOCK_LOG_FORMAT";

static SINK: OnceLock<Arc<Sink>> = OnceLock::new();

struct Log {
    level: Level,
    sink: Arc<Sink>,
}

/// Call [`finish`] before the process ends.
pub fn start() {
    let setting = |name| env::var(name).ok().filter(|text| !text.is_empty());
    let level = setting(LEVEL_VARIABLE).map_or(Ok(Level::INFO), |text| text.parse());
    let format = setting(FORMAT_VARIABLE).map(|text| text.to_ascii_lowercase());
    let style = Style { json: format.as_deref() == Some("json"), priority: is_journal() };
    let sink = SINK.get_or_init(|| Sink::start(style, io::stderr(), limit::WINDOW)).clone();
    let log = Log { level: *level.as_ref().unwrap_or(&Level::INFO), sink };
    tracing::subscriber::set_global_default(log).expect("the log starts once");

    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        finish();
        report(panic);
    }));
    if level.is_err() {
        warn!("{LEVEL_VARIABLE} is ignored. Set it to error, warn, info, debug or trace");
    }
    if !matches!(format.as_deref(), None | Some("text" | "json")) {
        warn!("{FORMAT_VARIABLE} is ignored. Set it to text or json");
    }
}

/// Waits until every line has been written, unless nobody reads them.
pub fn finish() {
    if let Some(sink) = SINK.get() {
        sink.flush();
    }
}

/// Children inherit the variable, so it counts only if it names our own standard error.
fn is_journal() -> bool {
    let own = rustix::fs::fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    own.is_ok_and(|own| env::var("JOURNAL_STREAM") == Ok(own))
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level.into())
    }

    fn event(&self, event: &Event<'_>) {
        let (metadata, entry) = (event.metadata(), Entry::of(event));
        if metadata.target().split("::").next() == Some(env!("CARGO_CRATE_NAME")) {
            self.sink.write(&entry);
        } else {
            self.sink.offer(metadata.name(), entry);
        }
    }

    // No span is ever enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

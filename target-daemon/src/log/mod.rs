//! The log: one line on standard error for each event, as plain text or JSON.
//!
//! A peer or a drive can cause the lines of the data path at any rate, so those pass a rate limit
//! and never wait for the reader. The daemon's own lines are never limited.

mod limit;
mod line;
mod sink;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};
use std::{env, io, panic};

use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber, warn};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use line::{Entry, Style};
use sink::Sink;

const LEVEL_VARIABLE: &str = "FARBLOCK_LOG";
const FORMAT_VARIABLE: &str = "FARBLOCK_LOG_FORMAT";

static SINK: OnceLock<Arc<Sink>> = OnceLock::new();

/// The crates whose lines are never limited, and may wait for the reader. Workers run none of
/// their logging code, so code for the data path must not move into them.
const DAEMON_CRATES: [&str; 2] = [env!("CARGO_CRATE_NAME"), "farblockd"];

struct SinkLayer(Arc<Sink>);

/// Call [`finish`] before the process ends.
pub fn start() {
    let setting = |name| env::var(name).ok().filter(|text| !text.is_empty());
    let level = setting(LEVEL_VARIABLE).map_or(Ok(Level::INFO), |text| text.parse());
    let format = setting(FORMAT_VARIABLE).map(|text| text.to_ascii_lowercase());
    let style = Style { json: format.as_deref() == Some("json"), priority: is_journal() };
    let sink = SINK.get_or_init(|| Sink::start(style, io::stderr(), limit::WINDOW)).clone();
    let subscriber = subscriber(*level.as_ref().unwrap_or(&Level::INFO), sink);
    tracing::subscriber::set_global_default(subscriber).expect("the log starts once");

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

fn subscriber(level: Level, sink: Arc<Sink>) -> impl Subscriber + Send + Sync {
    tracing_subscriber::registry().with(LevelFilter::from(level)).with(SinkLayer(sink))
}

impl<S: Subscriber> Layer<S> for SinkLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (metadata, entry) = (event.metadata(), Entry::of(event));
        if metadata.target().split("::").next().is_some_and(|name| DAEMON_CRATES.contains(&name)) {
            self.0.write(&entry);
        } else {
            self.0.write_limited(metadata.name(), entry);
        }
    }
}

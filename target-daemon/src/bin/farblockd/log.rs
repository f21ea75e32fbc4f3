//! The log: one line of plain text for each event, on standard error.

use std::{env, fmt, io};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

const LEVEL_VARIABLE: &str = "FARBLOCK_LOG";

struct Line;

pub fn start() {
    let level = env::var(LEVEL_VARIABLE).ok().map(|text| text.parse::<Level>());
    tracing_subscriber::fmt()
        .with_max_level(*level.iter().flatten().next().unwrap_or(&Level::INFO))
        .with_writer(io::stderr)
        // Complaining of a closed standard error would panic, and stop the target.
        .log_internal_errors(false)
        .event_format(Line)
        .init();
    if let Some(Err(_)) = level {
        tracing::warn!("{LEVEL_VARIABLE} is ignored. Set it to error, warn, info, debug or trace");
    }
}

/// `text` with its control characters escaped, so that a name can't forge a line.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let prefix = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            Level::INFO => "",
            _ => "debug: ",
        };
        let mut text = String::new();
        context.format_fields(Writer::new(&mut text), event)?;
        writeln!(writer, "{prefix}{}", printable(&text))
    }
}

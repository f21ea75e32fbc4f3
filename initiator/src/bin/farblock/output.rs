//! Reports on standard output, and the log on standard error.

use std::fmt;
use std::io::{self, Write};

use farblock_fabric::printable;
use serde::Serialize;
use tracing::{Event, Level};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::Registry;

/// Starts logging to standard error. Long-running commands ask for timestamps.
pub fn start_log(with_time: bool) {
    // A log that cannot be written must not take a mount down.
    let log = tracing_subscriber::fmt().with_writer(io::stderr).log_internal_errors(false);
    log.event_format(Line { with_time }).init();
}

struct Line {
    with_time: bool,
}

impl<N: for<'a> FormatFields<'a> + 'static> FormatEvent<Registry, N> for Line {
    fn format_event(
        &self,
        context: &FmtContext<'_, Registry, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        if self.with_time {
            SystemTime.format_time(&mut line)?;
            line.write_char(' ')?;
        }
        line.write_str(match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        })?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

pub fn json(report: &impl Serialize) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(report)?)?)
}

pub fn yes_or_no(yes: bool) -> String {
    if yes { "yes" } else { "no" }.into()
}

/// Prints rows in columns. Control characters are escaped, since a target chooses some of the text.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> anyhow::Result<()> {
    let rows = Vec::from_iter(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [_; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let mut output = io::stdout().lock();
    for row in &rows {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        writeln!(output, "{}", String::from_iter(cells).trim_end())?;
    }
    Ok(())
}

//! Reports on standard output.

use std::io::{self, Write};

use farblock_fabric::columns;
use serde::Serialize;

pub fn json(report: &impl Serialize) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(report)?)?)
}

pub fn yes_or_no(yes: bool) -> String {
    if yes { "yes" } else { "no" }.into()
}

/// Prints rows in columns. Control characters are escaped, since a target chooses some of the text.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> anyhow::Result<()> {
    let mut output = io::stdout().lock();
    for line in columns(rows) {
        writeln!(output, "{line}")?;
    }
    Ok(())
}

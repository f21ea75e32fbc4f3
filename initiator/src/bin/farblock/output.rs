//! Reports on standard output.

use std::io::{self, Write};

use farblock_fabric::printable;
use serde::Serialize;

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

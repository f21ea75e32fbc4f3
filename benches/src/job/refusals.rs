//! Everything that is wrong with some jobs, so that one run shows it all.

use std::collections::HashSet;
use std::fmt;

use anyhow::{Error, Result};

use super::given::Unsupported;

const MAX_SHOWN: usize = 100;

#[derive(Debug, Default)]
pub struct Refusals {
    lines: Vec<String>,
    /// A global option is refused for each job that inherits it.
    seen: HashSet<String>,
    has_unsupported: bool,
}

impl Refusals {
    /// Notes an error, and gives the value if there is none.
    pub fn note<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.add(error)).ok()
    }

    fn add(&mut self, error: Error) {
        let (lines, has_unsupported) = match error.downcast::<Self>() {
            Ok(several) => (several.lines, several.has_unsupported),
            Err(one) => (vec![format!("{one:#}")], one.is::<Unsupported>()),
        };
        self.lines.extend(lines.into_iter().filter(|line| self.seen.insert(line.clone())));
        self.has_unsupported |= has_unsupported;
    }

    pub fn finish(self) -> Result<()> {
        if self.lines.is_empty() { Ok(()) } else { Err(self.into()) }
    }
}

impl fmt::Display for Refusals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lines[..self.lines.len().min(MAX_SHOWN)].join("\n"))?;
        if self.lines.len() > MAX_SHOWN {
            write!(f, "\nand {} more", self.lines.len() - MAX_SHOWN)?;
        }
        if self.has_unsupported {
            f.write_str(
                "\nWithout such an option a job may write more, or elsewhere. Say what it does \
                 with the options that --help lists, or use fio with Farblock's engine",
            )?;
        }
        Ok(())
    }
}

impl std::error::Error for Refusals {}

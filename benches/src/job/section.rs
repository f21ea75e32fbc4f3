//! Options as they are written, in sections.

use std::fmt;

/// One option, as it was written.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub name: String,
    pub value: Option<String>,
    /// The file and line, for messages.
    pub origin: String,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.value.iter().try_for_each(|value| write!(f, "={value}"))
    }
}

#[derive(Clone, Debug)]
pub struct Section {
    pub name: String,
    pub settings: Vec<Setting>,
}

impl Section {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), settings: Vec::new() }
    }

    pub(super) fn is_global(&self) -> bool {
        self.name.starts_with("global")
    }
}

/// A job's section, with the global settings that came before it.
#[derive(Clone, Debug)]
pub struct Definition {
    pub section: Section,
    pub inherited: Vec<Setting>,
    /// The job is the first of its file, and so waits for the jobs of the previous file.
    pub(super) starts_a_file: bool,
}

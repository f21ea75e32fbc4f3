//! What each check found, and how that is shown.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Result, bail};
use farblock_fabric::printable;
use serde::Serialize;
use serde_json::json;

use super::remedy::Remedy;
use crate::output;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Worth knowing, but normal on many machines.
    Note,
    /// It costs speed, or a feature that the user may not need.
    Warn,
    /// It stops the user.
    Fail,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub level: Level,
    pub check: &'static str,
    /// The device, subsystem or namespace, for a check that applies to several.
    pub subject: Option<String>,
    pub message: String,
    #[serde(flatten)]
    pub remedy: Remedy,
}

impl Finding {
    pub fn new(level: Level, check: &'static str, message: impl Display) -> Self {
        let (message, remedy) = (message.to_string(), Remedy::default());
        Self { level, check, subject: None, message, remedy }
    }

    pub fn fail(check: &'static str, message: impl Display) -> Self {
        Self::new(Level::Fail, check, message)
    }

    pub fn about(self, subject: impl Display) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }

    pub fn remedy(self, remedy: Remedy) -> Self {
        Self { remedy, ..self }
    }

    pub fn advice(self, advice: impl Display) -> Self {
        self.remedy(Remedy::advice(advice))
    }

    /// Formats the finding. A target chooses some of the text, so control characters are escaped.
    fn lines(&self) -> String {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Note => "note",
            Level::Warn => "warn",
            Level::Fail => "FAIL",
        };
        let subject = self.subject.as_ref().map_or(String::new(), |it| format!("{it}: "));
        let mut lines = vec![format!("{level:4}  {:9}  {subject}{}", self.check, self.message)];
        lines.extend(self.remedy.advice.iter().map(|advice| format!("{:17}{advice}", "")));
        lines.extend(self.remedy.fix.iter().map(|fix| format!("{:17}$ {fix}", "")));
        lines.iter().map(|line| printable(line) + "\n").collect()
    }
}

/// Prints each finding as it is made, since a step can take seconds. JSON comes at the end.
pub struct Report {
    json: bool,
    findings: Vec<Finding>,
    printed: io::Result<()>,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self { json, findings: Vec::new(), printed: Ok(()) }
    }

    pub fn add(&mut self, finding: Finding) {
        self.print(&finding.lines());
        self.findings.push(finding);
    }

    /// Adds a finding that appears only in JSON.
    pub fn add_to_json(&mut self, finding: Finding) {
        self.findings.push(finding);
    }

    pub fn paragraph(&mut self) {
        self.print("\n");
    }

    pub fn has_failed(&self) -> bool {
        self.failures() > 0
    }

    pub fn failures(&self) -> usize {
        self.findings.iter().filter(|it| it.level == Level::Fail).count()
    }

    /// Ends with `verdict`, or with an error if a check has failed.
    pub fn finish(mut self, verdict: &str) -> Result<()> {
        let failure = self.findings.iter().find(|it| it.level == Level::Fail).map(|it| it.check);
        if self.json {
            output::json(&json!({"ok": failure.is_none(), "checks": self.findings}))?;
        }
        self.paragraph();
        if let Some(check) = failure {
            bail!("the {check} check failed. Fix that, and run this again");
        }
        self.print(&format!("{verdict}\n"));
        Ok(self.printed?)
    }

    fn print(&mut self, text: &str) {
        if !self.json && self.printed.is_ok() {
            self.printed = io::stdout().write_all(text.as_bytes());
        }
    }
}

//! An event, and the line that it becomes.

use std::fmt;
use std::time::SystemTime;

use farblock_fabric::printable;
use serde::{Serialize, Serializer};
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::{Event, Level};

#[derive(Clone, Copy, Default)]
pub struct Style {
    pub json: bool,
    /// Whether a line starts with its syslog priority, which the journal takes off.
    pub priority: bool,
}

pub struct Entry {
    pub level: Level,
    /// The message is complete by itself. The fields repeat parts of it, for programs.
    pub message: String,
    pub fields: Vec<(&'static str, Value)>,
}

impl Entry {
    pub fn of(event: &Event<'_>) -> Self {
        let mut entry =
            Self { level: *event.metadata().level(), message: String::new(), fields: Vec::new() };
        event.record(&mut entry);
        entry
    }

    pub fn field(&self, name: &str) -> Option<&Value> {
        self.fields.iter().find(|field| field.0 == name).map(|field| &field.1)
    }

    pub fn line(&self, style: Style) -> String {
        let (priority, prefix) = match self.level {
            Level::ERROR => ("<3>", "error: "),
            Level::WARN => ("<4>", "warning: "),
            Level::INFO => ("<6>", ""),
            _ => ("<7>", "debug: "),
        };
        let priority = if style.priority { priority } else { "" };
        if style.json {
            format!("{priority}{}\n", serde_json::to_string(self).expect("every key is text"))
        } else {
            format!("{priority}{prefix}{}\n", printable(&self.message))
        }
    }
}

impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let head: [(_, Value); _] = [
            ("time", humantime::format_rfc3339_micros(SystemTime::now()).to_string().into()),
            ("level", self.level.as_str().to_ascii_lowercase().into()),
            ("message", self.message.trim_start().into()),
        ];
        to.collect_map(head.iter().chain(&self.fields).map(|(name, value)| (name, value)))
    }
}

impl Visit for Entry {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => self.message = value.to_owned(),
            name => self.fields.push((name, value.into())),
        }
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.fields.push((field.name(), value.into()));
    }
}

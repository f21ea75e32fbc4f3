//! The configuration that is being written, with a comment for each difference.

use std::fmt::Display;

use crate::log::printable;

#[derive(Default)]
pub struct Sheet {
    pub text: String,
    /// The differences, which are comments in the text too.
    pub notes: Vec<String>,
    /// Whether tables and keys are written as comments.
    pub is_disabled: bool,
}

impl Sheet {
    pub fn comment(&mut self, text: &str) {
        self.text += &format!("# {}\n", printable(text));
    }

    pub fn note(&mut self, text: String) {
        self.comment(&text);
        self.notes.push(text);
    }

    pub fn table(&mut self, name: &str) {
        self.text.push('\n');
        self.line(&format!("[[{name}]]"));
    }

    /// `value` is already TOML.
    pub fn key(&mut self, name: &str, value: impl Display) {
        self.line(&format!("{name} = {value}"));
    }

    pub fn string(&mut self, name: &str, value: impl Display) {
        // A string of JSON is one of TOML, on one line, but for this character.
        let quoted = serde_json::Value::from(value.to_string()).to_string();
        self.key(name, quoted.replace('\u{7f}', r"\u007f"));
    }

    fn line(&mut self, line: &str) {
        self.text += &format!("{}{line}\n", if self.is_disabled { "# " } else { "" });
    }
}

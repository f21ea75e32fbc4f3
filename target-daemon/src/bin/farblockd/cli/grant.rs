//! The flags that say what a host must prove, and what it may use.

use clap::Args;

use farblock_target::export::NamespaceExport;
use serde_json::{Value, json};

use super::changes::{absolute_text, given};
use crate::config::Keys;

/// What is left out stays as it is.
#[derive(Args)]
pub struct Grant {
    /// Make it prove the key in this file, or none
    #[arg(long, value_name = "FILE", value_parser = file)]
    dhchap_key_file: Option<Value>,
    /// Prove to it the key in this file when it asks, or none
    #[arg(long, value_name = "FILE", value_parser = file)]
    dhchap_controller_key_file: Option<Value>,
    /// Show it only these namespaces, such as 1,2, or all, or none
    #[arg(long, value_name = "IDS", value_parser = ids)]
    namespaces: Option<Value>,
    /// Refuse its writes and its reservations
    #[arg(long)]
    read_only: bool,
    /// Undo --read-only
    #[arg(long, conflicts_with = "read_only")]
    read_write: bool,
}

impl Grant {
    pub fn keys(self) -> Keys {
        given([
            ("dhchap_key_file", self.dhchap_key_file),
            ("dhchap_controller_key_file", self.dhchap_controller_key_file),
            ("namespaces", self.namespaces),
            (
                "read_only",
                self.read_only.then_some(json!(true)).or(self.read_write.then_some(Value::Null)),
            ),
        ])
    }
}

fn file(text: &str) -> Result<Value, String> {
    if text == "none" { Ok(Value::Null) } else { absolute_text(text).map(Value::from) }
}

fn ids(text: &str) -> Result<Value, &'static str> {
    let id =
        |it: &str| it.trim().parse().ok().filter(|id| (1..=NamespaceExport::MAX_ID).contains(id));
    match text {
        "all" => Ok(Value::Null),
        "none" => Ok(json!([])),
        _ => text
            .split(',')
            .map(id)
            .collect::<Option<_>>()
            .ok_or("give IDs such as 1,2, or all, or none"),
    }
}

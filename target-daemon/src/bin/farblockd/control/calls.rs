//! The calls that change something, and their answers.

use std::fmt;

use farblock_fabric::Address;
use farblock_nvme::Nqn;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::status;
use crate::config::Keys;
use crate::state::Adoption;

pub struct Change {
    pub action: Action,
    pub flags: Flags,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Flags {
    /// Only say what would change.
    pub dry_run: bool,
    pub allow_shrink: bool,
    /// Delete the identifiers and reservations of the namespaces that are removed.
    pub forget: bool,
    /// Set up the reservations of a promotable namespace that has none.
    pub init: bool,
    /// Take namespaces away even from hosts that have reserved them or are using them.
    pub force: bool,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Reload,
    /// Makes the item if it is missing, and sets these keys.
    Put(Item, Keys),
    Patch(Item, Keys),
    Remove(Item),
    /// A namespace whose ID the daemon chooses.
    Append(Nqn, Keys),
    /// To this size, or to that of its medium.
    Resize(Nqn, u32, Option<Value>),
    /// The drive at this path, or at the one that it has.
    Adopt(Nqn, u32, Option<String>, Adoption),
    Ana(AnaChange),
    /// A host's connections to one subsystem, or to all.
    Disconnect(Option<Nqn>, Nqn),
    Promote(Nqn),
    Demote(Nqn),
}

/// Something that has a table in the configuration.
#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Listener(Address),
    Referral(Address),
    Subsystem(Nqn),
    Host(Nqn, Nqn),
    Namespace(Nqn, u32),
}

impl Item {
    /// The key that names it, with its value.
    pub fn key(&self) -> (&'static str, Value) {
        match self {
            Self::Listener(address) | Self::Referral(address) => {
                ("address", json!(address.to_string()))
            }
            Self::Subsystem(nqn) | Self::Host(_, nqn) => ("nqn", json!(nqn.as_str())),
            Self::Namespace(_, id) => ("id", json!(id)),
        }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Listener(address) => write!(f, "listener {address}"),
            Self::Referral(address) => write!(f, "referral {address}"),
            Self::Subsystem(nqn) => write!(f, "subsystem {nqn}"),
            Self::Host(nqn, host) => write!(f, "host {host} in {nqn}"),
            Self::Namespace(nqn, id) => write!(f, "namespace {id} of {nqn}"),
        }
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AnaChange {
    pub group: u32,
    pub state: String,
    /// `None` for all.
    pub listener: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    /// Empty if all was as asked already.
    pub changes: Vec<String>,
    pub warnings: Vec<String>,
    /// The one that the call was about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<status::Namespace>,
}

/// Why a call has failed. Only with the last has anything changed.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Conflict(String),
    #[error("the change has been made, but {0}")]
    Unfinished(String),
}

impl Refusal {
    pub fn has_changed_nothing(&self) -> bool {
        !matches!(self, Self::Unfinished(_))
    }

    pub fn missing(item: &Item) -> Self {
        Self::Missing(format!("there is no {item}. See `farblockd status`"))
    }
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Self::Conflict(format!("{error:#}"))
    }
}

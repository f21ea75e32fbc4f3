//! The calls that change something, and their answer.

use std::fmt;

use farblock_nvme::{Nqn, Nsid};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::status;

/// Keys of the configuration file to set, in order. A null removes its key.
pub type Keys = Vec<(String, Value)>;

/// One call that changes a daemon.
#[derive(Debug, PartialEq)]
pub struct Change {
    /// What to do.
    pub action: Action,
    /// How to do it.
    pub flags: Flags,
}

/// The options of a change, which travel in the query string.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Flags {
    /// Only say what would change.
    pub dry_run: bool,
    /// Let a namespace become smaller.
    pub allow_shrink: bool,
    /// Delete the identifiers and reservations of the namespaces that are removed.
    pub forget: bool,
    /// Set up the reservations of a promotable namespace that has none.
    pub init: bool,
    /// Take namespaces away even from hosts that have reserved them or are using them.
    pub force: bool,
}

/// What a change does. The first [`Nqn`] names the subsystem.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Loads the configuration file again.
    Reload,
    /// Creates the item if it is missing, and sets these keys.
    Put(Item, Keys),
    /// Sets these keys of an item that exists.
    Patch(Item, Keys),
    /// Removes the item.
    Remove(Item),
    /// Adds a namespace, whose NSID the daemon chooses.
    Append(Nqn, Keys),
    /// Resizes a namespace to this size, or with `None` to the size of its device or file.
    Resize(Nqn, Nsid, Option<Value>),
    /// Gives a namespace the drive at this path, or with `None` the drive now at its own path.
    Adopt(Nqn, Nsid, Option<String>, Adoption),
    /// Sets the state of an ANA group.
    Ana(AnaChange),
    /// Closes a host's connections to one subsystem, or with `None` to all.
    Disconnect(Option<Nqn>, Nqn),
    /// Makes this the active target of a pair.
    Promote(Nqn),
    /// Makes this the standby target of a pair.
    Demote(Nqn),
}

/// Something that has a table in the configuration file.
#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    /// A listener, by an address such as `tcp://192.0.2.1:4420`.
    Listener(String),
    /// A referral, by its address.
    Referral(String),
    /// A subsystem.
    Subsystem(Nqn),
    /// A subsystem's host, which is the second name.
    Host(Nqn, Nqn),
    /// A subsystem's namespace.
    Namespace(Nqn, Nsid),
}

/// How a namespace adopts a drive.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Adoption {
    /// The drive holds the old data, so hosts may take it for the same disk.
    pub keep_identifiers: bool,
    /// Start with no reservations if they are missing or damaged.
    pub reset_reservations: bool,
}

/// A new state for an ANA group.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AnaChange {
    /// The ANA group ID.
    pub group: u32,
    /// `optimized`, `non-optimized` or `inaccessible`.
    pub state: String,
    /// The address of one listener, or `None` for all.
    pub listener: Option<String>,
}

/// The answer to a change that has succeeded.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// A sentence for each thing that changed. Empty if all was as asked already.
    pub changes: Vec<String>,
    /// A sentence for each thing that may surprise the operator.
    pub warnings: Vec<String>,
    /// The status of the namespace that the call set, if it set one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<status::Namespace>,
}

impl From<Action> for Change {
    fn from(action: Action) -> Self {
        Self { action, flags: Flags::default() }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Listener(address) => write!(f, "listener {address}"),
            Self::Referral(address) => write!(f, "referral {address}"),
            Self::Subsystem(nqn) => write!(f, "subsystem {nqn}"),
            Self::Host(nqn, host) => write!(f, "host {host} in {nqn}"),
            Self::Namespace(nqn, nsid) => write!(f, "namespace {nsid} of {nqn}"),
        }
    }
}

//! The calls that change something, and their answer.

use farblock_nvme::{Nqn, Nsid};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::status;
use crate::volume::{Volume, VolumeAction};

/// Keys of the configuration file to set, in order. A null removes its key.
pub type Keys = Vec<(String, Value)>;

/// One call that changes a daemon.
#[derive(Debug, PartialEq)]
pub struct Change {
    pub action: Action,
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
    /// Delete a volume's snapshots with it.
    pub with_snapshots: bool,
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
    Remove(Item),
    /// Adds a namespace, whose NSID the daemon chooses.
    Append(Nqn, Keys),
    /// Resizes a namespace to this size, or with `None` to the size of its device or file.
    Resize(Nqn, Nsid, Option<Value>),
    /// Gives a namespace the drive at this path, or with `None` the drive now at its own path.
    Adopt(Nqn, Nsid, Option<String>, Adoption),
    Ana(AnaChange),
    /// Closes a host's connections to one subsystem, or with `None` to all.
    Disconnect(Option<Nqn>, Nqn),
    /// Makes this the active target of a pair.
    Promote(Nqn),
    /// Makes this the standby target of a pair.
    Demote(Nqn),
    Volume(VolumeAction),
}

/// Something that has a table in the configuration file. The first [`Nqn`] names the subsystem.
#[derive(Clone, Debug, PartialEq, strum::Display)]
pub enum Item {
    /// A listener, by an address such as `tcp://192.0.2.1:4420`.
    #[strum(to_string = "listener {0}")]
    Listener(String),
    #[strum(to_string = "referral {0}")]
    Referral(String),
    #[strum(to_string = "pool {0}")]
    Pool(String),
    #[strum(to_string = "subsystem {0}")]
    Subsystem(Nqn),
    /// A host's definition, by its NQN or its short name. Removing it removes the host everywhere.
    #[strum(to_string = "host {0}")]
    DefinedHost(Nqn),
    /// A subsystem's host, by its NQN or its short name, or a group of hosts as `@GROUP`.
    #[strum(to_string = "host {1} in {0}")]
    Host(Nqn, Nqn),
    #[strum(to_string = "namespace {1} of {0}")]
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
    /// The status of the volumes or snapshots that the call set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<Volume>,
}

impl From<Action> for Change {
    fn from(action: Action) -> Self {
        Self { action, flags: Flags::default() }
    }
}

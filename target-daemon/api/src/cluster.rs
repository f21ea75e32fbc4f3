//! The gateways of a pool in Ceph, as one of them last saw them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cluster {
    /// This gateway is in touch with Ceph. Otherwise it serves nothing, and the rest may be old.
    pub has_lease: bool,
    /// How many clients this gateway has had blocklisted since it started.
    pub takeovers: u64,
    /// How often the others have expelled it since then.
    pub expulsions: u64,
    pub gateways: Vec<Gateway>,
    pub groups: Vec<Group>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gateway {
    pub number: u16,
    /// The name of its machine.
    pub name: String,
    /// It is the daemon that answers.
    pub is_this: bool,
    pub state: GatewayState,
    pub listeners: Vec<String>,
    /// The groups that it serves.
    pub groups: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum GatewayState {
    Starting,
    Serving,
    Draining,
    /// No listener of one of its transports works.
    NoListener,
    Stopping,
    Down,
}

/// Volumes that move among the gateways together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Group {
    pub id: u32,
    pub volumes: usize,
    /// The gateways that hosts are told of.
    pub paths: Vec<u16>,
    /// The gateway that serves it. `None` while it moves.
    pub gateway: Option<u16>,
    /// Why the gateway that should serve it cannot.
    pub fault: Option<String>,
}

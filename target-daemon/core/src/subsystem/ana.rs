//! Asymmetric Namespace Access (ANA): whether each group of namespaces can be used at each
//! listener.

use std::net::SocketAddr;
use std::str::FromStr;

use farblock_fabric::{Address, Endpoint};
use farblock_nvme::log;

use crate::export::{NamespaceExport, SubsystemExport};

/// The state of an ANA group at one listener.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum AnaState {
    /// Hosts should use this path.
    #[default]
    Optimized,
    /// Hosts should use this path only if they have no better one.
    NonOptimized,
    /// I/O on this path is refused. Hosts use another path, or wait.
    Inaccessible,
}

impl AnaState {
    const ALL: [Self; 3] = [Self::Optimized, Self::NonOptimized, Self::Inaccessible];

    pub(crate) fn code(self) -> log::AnaState {
        match self {
            Self::Optimized => log::AnaState::OPTIMIZED,
            Self::NonOptimized => log::AnaState::NON_OPTIMIZED,
            Self::Inaccessible => log::AnaState::INACCESSIBLE,
        }
    }
}

impl FromStr for AnaState {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|state| state.to_string() == text).ok_or_else(|| {
            format!("{text:?} is not a state. Give optimized, non-optimized or inaccessible")
        })
    }
}

/// The state of every ANA group at one listener.
#[derive(Clone, Copy)]
pub(crate) struct AnaStates([AnaState; NamespaceExport::MAX_ANA_GROUP as usize]);

impl AnaStates {
    pub(crate) fn all(state: AnaState) -> Self {
        Self([state; _])
    }

    #[inline]
    pub(crate) fn get(&self, group: u32) -> AnaState {
        self.0[group as usize - 1]
    }

    pub(crate) fn set(&mut self, group: u32, state: AnaState) {
        self.0[group as usize - 1] = state;
    }
}

/// A listener, which NVMe calls a port. One that is closed and opened again is a new `Port`.
pub(crate) struct Port {
    pub endpoint: Endpoint,
    /// The PORTID in the Discovery log page.
    pub id: u16,
    /// The address as it was configured. `None` if it is for discovery only.
    pub name: Option<Address>,
    /// It requires TLS.
    pub tls: bool,
}

impl Port {
    /// Whether hosts may use `subsystem` through this listener.
    pub(crate) fn offers(&self, subsystem: &SubsystemExport) -> bool {
        let is_listed = |name| subsystem.listeners.as_ref().is_none_or(|all| all.contains(name));
        subsystem.nqn.is_discovery() || self.name.as_ref().is_some_and(is_listed)
    }

    /// Whether a connection that has reached `local` came through this listener.
    pub(crate) fn serves(&self, local: Endpoint) -> bool {
        let (own, other) = (self.endpoint.socket, local.socket);
        let is_wildcard = own.ip().is_unspecified() && own.is_ipv4() == other.is_ipv4();
        // The VLANs of one card share one link-local address.
        let zone = |it| if let SocketAddr::V6(it) = it { it.scope_id() } else { 0 };
        let is_same_link = zone(own) == zone(other) || zone(own) == 0 || zone(other) == 0;
        (self.endpoint.transport, own.port()) == (local.transport, other.port())
            && (is_wildcard || own.ip() == other.ip() && is_same_link)
    }
}

#[test]
fn a_link_local_listener_serves_only_its_own_link() {
    let at =
        |text: &str| Endpoint { transport: crate::Transport::Tcp, socket: text.parse().unwrap() };
    let port = Port { endpoint: at("[fe80::1%3]:4420"), id: 1, name: None, tls: false };
    assert_eq!(
        ["[fe80::1%3]:4420", "[fe80::1%4]:4420"].map(|it| port.serves(at(it))),
        [true, false]
    );
}

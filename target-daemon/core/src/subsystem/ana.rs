//! Asymmetric Namespace Access (ANA): whether each group of namespaces can be used at each
//! listener.

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;

use farblock_fabric::Endpoint;
use farblock_nvme::log;

use crate::export::NamespaceExport;

/// The state of an ANA group at one listener.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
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

impl fmt::Display for AnaState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Optimized => "optimized",
            Self::NonOptimized => "non-optimized",
            Self::Inaccessible => "inaccessible",
        })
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

/// One listener's states.
pub(crate) struct Port {
    pub endpoint: Endpoint,
    /// The PORTID in the Discovery log page.
    pub id: u16,
    states: [AtomicU8; NamespaceExport::MAX_ANA_GROUP as usize],
}

impl Port {
    /// Every group is optimized.
    pub(crate) fn new(endpoint: Endpoint, id: u16) -> Self {
        Self { endpoint, id, states: [const { AtomicU8::new(0) }; _] }
    }

    /// Whether a connection that has reached `local` came through this listener.
    pub(crate) fn serves(&self, local: Endpoint) -> bool {
        let (own, other) = (self.endpoint.socket, local.socket);
        let is_wildcard = own.ip().is_unspecified() && own.is_ipv4() == other.is_ipv4();
        (self.endpoint.transport, own.port()) == (local.transport, other.port())
            && (is_wildcard || own.ip() == other.ip())
    }

    pub(crate) fn state(&self, group: u32) -> AnaState {
        AnaState::ALL[usize::from(self.states[group as usize - 1].load(SeqCst))]
    }

    pub(crate) fn set_state(&self, group: u32, state: AnaState) {
        self.states[group as usize - 1].store(state as u8, SeqCst);
    }
}

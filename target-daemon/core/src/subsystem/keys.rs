//! Which keys a host has in a subsystem, and what it must do with them at a listener.

use farblock_nvme::Nqn;
use farblock_nvme::auth::Names;

use super::Subsystem;
use super::config::ConfigSnapshot;
use crate::export::{HostKeys, Key, KeyAge, KeySet, Keys, TlsKey};

/// A key that a host has proved. With secure concatenation, it is the one for DH-HMAC-CHAP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ProvedKey {
    Dhchap(Key),
    Tls(TlsKey),
}

/// What a TLS handshake has shown of a connection.
#[derive(Debug)]
pub(crate) struct TlsPeer {
    /// From the key's identity. Connect must give the same.
    pub names: Names,
    pub key: ProvedKey,
}

/// The keys of one host in one subsystem.
#[derive(Clone, Copy, Default)]
pub(crate) struct KeysInUse<'a> {
    pub dhchap: Option<&'a Keys>,
    pub tls: Option<&'a KeySet<TlsKey>>,
}

/// What a host has yet to do after Connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Demand {
    Nothing,
    Authentication,
    /// It must authenticate, and then connect again with the key for TLS that this generates.
    Concatenation,
}

impl<'a> KeysInUse<'a> {
    /// Adds the kinds of key that it lacks.
    fn or(self, more: &'a HostKeys) -> Self {
        Self { dhchap: self.dhchap.or(more.dhchap.as_ref()), tls: self.tls.or(more.tls.as_ref()) }
    }

    pub(crate) fn age_of(self, key: &ProvedKey) -> KeyAge {
        let age = match key {
            ProvedKey::Dhchap(key) => self.dhchap.map(|keys| keys.host.age_of(key)),
            ProvedKey::Tls(key) => self.tls.map(|keys| keys.age_of(key)),
        };
        age.unwrap_or(KeyAge::Removed)
    }
}

impl ConfigSnapshot {
    /// The discovery subsystem has no grants, so it takes the first keys that the host has anywhere.
    pub(crate) fn keys_of<'a>(&'a self, subsystem: &'a Subsystem, host: &Nqn) -> KeysInUse<'a> {
        if subsystem.nqn.is_discovery() {
            return self.all_keys_of(host).fold(KeysInUse::default(), KeysInUse::or);
        }
        let grant = subsystem.export.grants.get(host);
        let defined =
            self.hosts.by_nqn.get(host).filter(|_| grant.is_none_or(|it| !it.allow_no_key));
        let all = grant.map(|it| &it.keys).into_iter().chain(defined.map(|it| &it.keys));
        all.fold(KeysInUse::default(), KeysInUse::or)
    }

    /// The keys of the host's definition, and then those of each of its grants.
    pub(crate) fn all_keys_of(&self, host: &Nqn) -> impl Iterator<Item = &HostKeys> {
        let grants = self.subsystems.values().filter_map(move |it| it.export.grants.get(host));
        self.hosts.by_nqn.get(host).map(|it| &it.keys).into_iter().chain(grants.map(|it| &it.keys))
    }

    /// Why a host cannot connect to a subsystem for now.
    pub(crate) fn suspension<'a>(
        &'a self,
        subsystem: &'a Subsystem,
        host: &Nqn,
    ) -> Option<&'a str> {
        let own = subsystem.export.grants.get(host).and_then(|it| it.suspended.as_deref());
        let defined = self.hosts.by_nqn.get(host).filter(|_| !subsystem.nqn.is_discovery());
        own.or(defined.and_then(|it| it.suspended.as_deref()))
    }

    /// What a host must do on a connection without TLS. An error says why nothing would be enough.
    pub(crate) fn demand(
        &self,
        subsystem: &Subsystem,
        host: &Nqn,
        port_has_tls: bool,
    ) -> Result<Demand, &'static str> {
        if subsystem.nqn.is_discovery() && !port_has_tls {
            return Ok(Demand::Nothing);
        }
        let KeysInUse { dhchap, tls } = self.keys_of(subsystem, host);
        match (dhchap, tls, port_has_tls) {
            (Some(_), _, true) => Ok(Demand::Concatenation),
            (Some(_), _, false) => Ok(Demand::Authentication),
            (None, Some(_), true) => Err(
                "its listener requires TLS, and it has begun in plain text. Give it its TLS key",
            ),
            (None, None, true) => {
                Err("its listener requires TLS, and it has no key. Add a tls_key_file or a \
                 dhchap_key_file for it")
            }
            (None, Some(_), false) => Err(
                "it has only a TLS key, and its listener has no TLS. Let it use a listener that has \
                 `tls = true`, or add a dhchap_key_file for it",
            ),
            (None, None, false) if self.hosts.require_keys => {
                Err("it has no key, and require_keys is set. Add a key for it")
            }
            (None, None, false) => Ok(Demand::Nothing),
        }
    }

    /// Whether `require_keys` shuts a host out. One whose key files cannot be read just now has keys.
    pub(crate) fn lacks_required_key(&self, subsystem: &Subsystem, host: &Nqn) -> bool {
        self.hosts.require_keys
            && matches!(self.keys_of(subsystem, host), KeysInUse { dhchap: None, tls: None })
            && self.suspension(subsystem, host).is_none()
    }

    /// What the log calls a host.
    pub(crate) fn name_of(&self, host: &Nqn) -> String {
        let name = self.hosts.by_nqn.get(host).and_then(|it| it.name.clone());
        name.unwrap_or_else(|| host.to_string())
    }
}

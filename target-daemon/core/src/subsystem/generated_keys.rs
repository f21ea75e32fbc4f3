//! The keys for TLS that secure concatenation has generated.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_nvme::tls::{Identity, Psk};

use super::keys::{ProvedKey, TlsPeer};
use crate::export::Key;

/// How long a key is kept while no connection uses it.
const LIFETIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct GeneratedKeys(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// By the digest in the identity.
    entries: BTreeMap<String, Entry>,
    purge_at: Timestamp,
}

struct Entry {
    psk: Psk,
    /// Each connection that was made with the key has a clone.
    peer: Arc<TlsPeer>,
    expiry: Timestamp,
}

impl Entry {
    fn is_live(&self, now: Timestamp) -> bool {
        now < self.expiry || Arc::strong_count(&self.peer) > 1
    }
}

impl GeneratedKeys {
    /// Adds the outcome of an exchange in which the host has proved `key`.
    pub(crate) fn add(&self, psk: Psk, key: Key, now: Timestamp) -> Arc<TlsPeer> {
        let mut table = self.0.lock().unwrap();
        if now >= table.purge_at {
            table.entries.retain(|_, entry| entry.is_live(now));
            table.purge_at = now + LIFETIME;
        }
        let Identity { names, digest, .. } = psk.identity.clone();
        let peer = Arc::new(TlsPeer { names, key: ProvedKey::Dhchap(key) });
        let entry = Entry { psk, peer: peer.clone(), expiry: now + LIFETIME };
        table.entries.insert(digest.unwrap_or_default(), entry);
        peer
    }

    pub(crate) fn find(&self, identity: &Identity, now: Timestamp) -> Option<(Psk, Arc<TlsPeer>)> {
        let table = self.0.lock().unwrap();
        let entry = table.entries.get(identity.digest.as_ref()?)?;
        let is_meant = entry.psk.identity == *identity && entry.is_live(now);
        is_meant.then(|| (entry.psk.clone(), entry.peer.clone()))
    }
}

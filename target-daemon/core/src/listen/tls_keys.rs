//! Finding the key that a ClientHello was made with, or the reason why the target does not have it.

use std::sync::Arc;

use farblock_fabric::Timestamp;
use farblock_fabric::tls::{Alert, Handshake, KeyMismatch};
use farblock_nvme::auth::Names;
use farblock_nvme::tls::{Form, Identity, TlsKey};

use crate::subsystem::config::{ConfigSnapshot, SharedConfig};
use crate::subsystem::keys::{ProvedKey, TlsPeer};

/// The most keys that are tried for a host that has different ones in different subsystems.
const MAX_KEYS: usize = 64;

pub(super) struct TlsRefusal {
    pub alert: Alert,
    /// Whom the identity names, which nothing has proved.
    pub names: Option<Names>,
    pub reason: String,
}

/// Gives the handshake the first of the `offered` keys that the target has.
pub(super) fn choose_key(
    handshake: &mut Handshake,
    offered: &[Vec<u8>],
    shared: &SharedConfig,
) -> Result<Arc<TlsPeer>, TlsRefusal> {
    let mut refusal = TlsRefusal {
        alert: Alert::UNKNOWN_PSK_IDENTITY,
        names: None,
        reason: "the identity of its TLS key is not in NVMe's form, of version 0 or 1".into(),
    };
    for identity in offered.iter().filter_map(|it| Identity::parse(it)) {
        let tried = match identity.is_generated {
            true => try_generated(handshake, &identity, shared),
            false => try_configured(handshake, &identity, &shared.snapshot()),
        };
        match tried {
            Ok(peer) => return Ok(peer),
            Err((alert, reason)) => {
                refusal = TlsRefusal { alert, names: Some(identity.names), reason }
            }
        }
    }
    Err(refusal)
}

type Tried = Result<Arc<TlsPeer>, (Alert, String)>;

fn try_generated(handshake: &mut Handshake, identity: &Identity, shared: &SharedConfig) -> Tried {
    let (psk, peer) = shared.generated_keys.find(identity, Timestamp::now()).ok_or_else(|| {
        let reason = "its TLS key is from a secure concatenation that this target does not know, or \
                      no longer. It must authenticate again";
        (Alert::UNKNOWN_PSK_IDENTITY, reason.into())
    })?;
    handshake.try_key(&psk).map(|()| peer).map_err(|mismatch| explain(mismatch, identity))
}

fn try_configured(
    handshake: &mut Handshake,
    identity: &Identity,
    config: &ConfigSnapshot,
) -> Tried {
    let (Identity { names, hash, .. }, keys) = (identity, keys_for(&identity.names, config));
    let Some(first) = keys.first() else {
        let subsystem = config.subsystems.get(&names.subsystem);
        let reason = match subsystem.and_then(|it| config.suspension(it, &names.host)) {
            Some(reason) => reason.into(),
            None => format!("it has no TLS key for {}. Add a tls_key_file for it", names.subsystem),
        };
        return Err((Alert::UNKNOWN_PSK_IDENTITY, reason));
    };
    if keys.iter().all(|key| key.hash() != *hash) {
        let reason = format!(
            "its TLS key has the hash {hash}, and the one in its tls_key_file has {}. Give both \
             ends the same key",
            first.hash()
        );
        return Err((Alert::HANDSHAKE_FAILURE, reason));
    }
    let mut mismatch = None;
    for (key, form) in keys.into_iter().flat_map(|key| Form::ALL.map(|form| (key, form))) {
        let Some(psk) = key.psk(names, form).filter(|psk| psk.identity == *identity) else {
            continue;
        };
        match handshake.try_key(&psk) {
            Ok(()) => {
                let key = ProvedKey::Tls(key.clone());
                return Ok(Arc::new(TlsPeer { names: names.clone(), key }));
            }
            Err(error) => mismatch = Some(error),
        }
    }
    Err(mismatch.map_or_else(wrong_key, |mismatch| explain(mismatch, identity)))
}

/// For discovery, and for a subsystem that the host cannot use, any of its keys will do. Connect
/// then tells it what is wrong.
fn keys_for<'a>(Names { host, subsystem }: &Names, config: &'a ConfigSnapshot) -> Vec<&'a TlsKey> {
    let found = config.subsystems.get(subsystem);
    if let Some(found) = found.filter(|it| !it.nqn.is_discovery() && it.export.access.allows(host))
    {
        return config.keys_of(found, host).tls.iter().flat_map(|keys| keys.iter()).collect();
    }
    let mut all = Vec::new();
    for key in config.all_keys_of(host).flat_map(|it| &it.tls).flat_map(|keys| keys.iter()) {
        if all.len() < MAX_KEYS && !all.contains(&key) {
            all.push(key);
        }
    }
    all
}

fn wrong_key() -> (Alert, String) {
    let reason = "its TLS key is not the one in its tls_key_file, by either derivation. Give both \
                  ends the same key";
    (Alert::DECRYPT_ERROR, reason.into())
}

fn explain(mismatch: KeyMismatch, Identity { hash, digest, .. }: &Identity) -> (Alert, String) {
    match mismatch {
        KeyMismatch::Binder if digest.is_none() => wrong_key(),
        // The digest has shown that both ends start from the same key.
        KeyMismatch::Binder => {
            let reason = "it has the right TLS key, but its derivation is neither that of RFC 8446 \
                          nor that of nvme-cli's --compat. Update its nvme-cli or its kernel";
            (Alert::DECRYPT_ERROR, reason.into())
        }
        KeyMismatch::Other(error) => (
            Alert::HANDSHAKE_FAILURE,
            format!("{error}. Its key needs TLS 1.3, and the AES-GCM cipher suite that has {hash}"),
        ),
    }
}

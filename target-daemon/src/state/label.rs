//! What both targets of a pair must agree on about a namespace, stored after its reservations.
//!
//! A host takes two targets for paths to one disk. If their configurations differed, the first sign
//! would be a failover that gives the same blocks other numbers. So the first promotion records what
//! hosts are told, where both targets see it, and each later one compares.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{Identity, LoadRequest};

const VERSION: u64 = 1;

/// How the operator gets rid of a label.
const ERASE: &str = "zero the label, which is the 4 KiB at 64 KiB";

pub struct PairLabel {
    /// The keys of the configuration that must agree, with their values.
    keys: BTreeMap<&'static str, Value>,
    /// The drive's path. A target that has a record of the drive may use another.
    path: String,
}

impl PairLabel {
    pub const BYTES: usize = 4096;

    pub fn new(request: LoadRequest<'_>, identity: Identity) -> Result<Self> {
        let keys = BTreeMap::from([
            ("version", json!(VERSION)),
            ("nqn", json!(request.nqn.as_str())),
            ("id", json!(request.wanted.id)),
            ("nguid", json!(identity.nguid)),
            ("block_size", json!(identity.block_bytes)),
        ]);
        let label = Self { keys, path: request.wanted.label() };
        ensure!(
            label.text().len() <= Self::BYTES,
            "its `path` is too long for the label. Use a link"
        );
        Ok(label)
    }

    fn text(&self) -> String {
        let mut all = json!(self.keys);
        all["path"] = json!(self.path);
        all.to_string()
    }

    /// JSON, padded with zeroes.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = self.text().into_bytes();
        bytes.resize(Self::BYTES, 0);
        bytes
    }

    /// Whether `stored` holds this label. False if it is blank, and an error if it holds another.
    pub fn is_in(&self, stored: &[u8]) -> Result<bool> {
        let Some(found) = decode(stored) else { return Ok(false) };
        let version = found["version"].as_u64().with_context(|| {
            format!(
                "the label behind them is damaged, or is somebody's data. Check the path. To go \
                 on, {ERASE}, and promote with --init"
            )
        })?;
        ensure!(
            version <= VERSION,
            "their label has format version {version}, which is newer than this farblockd's \
             {VERSION}"
        );
        match self.keys.iter().find(|(key, own)| found[key] != **own) {
            None => Ok(true),
            Some((key, own)) => bail!(
                "they were set up with {key} = {}, and this target has {own}. Give both targets \
                 the same. To change it on both, {ERASE}, and promote with --init",
                found[key]
            ),
        }
    }

    /// Refuses reservations that were set up with another drive's path. Nothing else tells two
    /// replicated devices of one size apart.
    pub fn check_path(&self, stored: &[u8]) -> Result<()> {
        let found = &decode(stored).unwrap_or_default()["path"];
        ensure!(
            *found == self.path,
            "they were set up with path = {found}, and this target has {:?}. Check that it is not \
             another namespace's drive, and give both targets the same, with a link if need be. To \
             change it on both, {ERASE}, and promote with --init",
            self.path
        );
        Ok(())
    }

    /// Refuses a pair's reservations to a target that would serve them without being promoted.
    pub fn check_absent(stored: &[u8]) -> Result<()> {
        ensure!(
            !decode(stored).is_some_and(|it| it["version"].is_u64() && it["nqn"].is_string()),
            "they belong to a replicated pair, whose other target may be active. Set promotable = \
             true. If there is no pair any more, {ERASE}"
        );
        Ok(())
    }
}

/// `None` for zeroes, and null for anything else that is not JSON.
fn decode(stored: &[u8]) -> Option<Value> {
    let last = stored.iter().rposition(|&byte| byte != 0)?;
    Some(serde_json::from_slice(&stored[..=last]).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_changed_byte_is_never_taken_for_the_label_or_for_a_blank(at in 0..80_usize, byte: u8) {
            let fields = [("version", json!(VERSION)), ("nqn", json!("nqn.a")), ("id", json!(12))];
            let label = PairLabel { keys: fields.into(), path: "/dev/drbd0".into() };
            let mut stored = label.encode();
            prop_assert!(label.is_in(&stored).unwrap() && PairLabel::check_absent(&stored).is_err());
            label.check_path(&stored).unwrap();
            // White space may follow JSON.
            prop_assume!(stored[at] != byte && !byte.is_ascii_whitespace());
            stored[at] = byte;
            let verdict = label.is_in(&stored);
            prop_assert!(verdict.is_err() || verdict.unwrap() && label.check_path(&stored).is_err());
        }
    }
}

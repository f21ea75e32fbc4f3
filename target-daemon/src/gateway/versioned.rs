//! The form of every value that gateways store in Ceph: JSON, under a version.

use anyhow::{Result, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    value: T,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { version: VERSION, value })
        .expect("every key is text or a number")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let Versioned { version, .. } = serde_json::from_slice::<Versioned<Option<IgnoredAny>>>(bytes)?;
    ensure!(version == VERSION, "it has format version {version}. Upgrade farblockd");
    Ok(serde_json::from_slice::<Versioned<T>>(bytes)?.value)
}

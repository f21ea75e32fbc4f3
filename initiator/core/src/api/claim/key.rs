//! The key with which a claim is registered.
//!
//! A host has one key on any target, which all of its users and containers see, and a change of
//! that key names the old one. So it is where they agree on who took the claim, and how many share
//! it.

use std::fs;

use anyhow::{Context, Result};
use bitfield_struct::bitfield;

use crate::types::{Host, Uuid};

/// The key of a host that has chosen none. It is never 0, which stands for no key.
pub fn default_key(host: &Host) -> u64 {
    hash(&host.id())
}

fn hash(bytes: &[u8]) -> u64 {
    Uuid::new_v5(&Uuid::NAMESPACE_OID, bytes).as_u64_pair().0
}

#[bitfield(u64)]
#[derive(PartialEq, Eq)]
pub(super) struct ClaimKey {
    /// How many runtime folders have a process that took the claim. It is never 0.
    pub users: u8,
    /// A random number, which tells it from an earlier claim that another host has broken.
    #[bits(14)]
    nonce: u16,
    /// The rest are hashes: of the kernel's boot ID, the host's NQN, and the host's ID.
    #[bits(14)]
    pub boot: u16,
    #[bits(14)]
    pub nqn: u16,
    #[bits(14)]
    host_id: u16,
}

impl ClaimKey {
    /// The key of a new claim, with one user.
    pub(super) fn fresh(host: &Host) -> Result<Self> {
        const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
        let boot = fs::read(BOOT_ID).with_context(|| format!("cannot read {BOOT_ID}"))?;
        Ok(Self::of(host, &boot, Uuid::new_v4().as_fields().0 as u16))
    }

    fn of(host: &Host, boot: &[u8], nonce: u16) -> Self {
        let short = |number: u64| number as u16 >> 2;
        Self::new()
            .with_users(1)
            .with_nonce(short(nonce.into()))
            .with_boot(short(hash(boot)))
            .with_nqn(short(hash(host.nqn().as_str().as_bytes())))
            .with_host_id(short(hash(&host.id())) | 1)
    }

    /// `None` if the host's `key` is its default, or one that somebody chose.
    pub(super) fn parse(key: u64, host: &Host) -> Option<Self> {
        let (own, found) = (Self::of(host, &[], 0), Self::from_bits(key));
        (key != default_key(host) && found.host_id() == own.host_id() && found.users() > 0)
            .then_some(found)
    }
}

/// Whether `key` is that of a claim of `host`.
pub fn is_claim_key(key: u64, host: &Host) -> bool {
    ClaimKey::parse(key, host).is_some()
}

/// The part of a host's key that stays the same for as long as its claim lasts.
pub(super) fn stable_part(key: u64, host: &Host) -> u64 {
    ClaimKey::parse(key, host).map_or(key, |it| it.with_users(1).into_bits())
}

#[test]
fn a_key_tells_a_clone_a_reboot_and_a_later_claim_from_one_more_user() {
    let host = |nqn: &str| Host::new(nqn.parse().unwrap(), [7; 16]);
    let (own, clone) = (host("nqn.2026-12.org.example:a"), host("nqn.2026-12.org.example:b"));
    let key = ClaimKey::of(&own, b"first", 4);
    assert_eq!(ClaimKey::parse(key.into_bits(), &clone), Some(key));
    assert_ne!(key.nqn(), ClaimKey::of(&clone, b"first", 4).nqn());
    assert_ne!(key.boot(), ClaimKey::of(&own, b"second", 4).boot());
    assert_eq!(stable_part(key.with_users(9).into_bits(), &own), key.into_bits());
    assert_ne!(stable_part(ClaimKey::of(&own, b"first", 8).into_bits(), &own), key.into_bits());
    for chosen in [1, 42, u32::MAX.into(), default_key(&own)] {
        assert!(!is_claim_key(chosen, &own) && stable_part(chosen, &own) == chosen);
    }
}

//! Who shares a claim: the key with which it is registered, and the processes that count in that.
//!
//! A host has one key on any target, which all of its users and containers see, and a change of
//! that key names the old one. So it is where they agree on who took the claim, and how many share
//! it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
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
    pub(super) fn fresh(host: &Host) -> anyhow::Result<Self> {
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

/// The processes that share one runtime folder and rely on one claim. They count as one user of it.
pub(super) struct Users {
    /// Each process has a shared lock on this file.
    shared: File,
    /// This file has the key of the claim that counts them, and outlasts a process that is killed.
    counted: PathBuf,
}

impl Users {
    /// Adds this process. `name` stands for the host and the namespace.
    pub(super) fn join(folder: &Path, name: &str) -> anyhow::Result<Self> {
        let path = folder.join(format!("{name}.claim"));
        let shared = File::create(&path).and_then(|file| file.lock_shared().map(|()| file));
        let shared = shared.with_context(|| format!("cannot lock {}", path.display()))?;
        Ok(Self { shared, counted: path.with_extension("counted") })
    }

    /// Keeps the others from taking the claim, until the file is dropped.
    pub(super) fn lock(&self) -> io::Result<File> {
        let file = File::options().create(true).append(true).open(&self.counted)?;
        file.lock().map(|()| file)
    }

    pub(super) fn are_counted_by(&self, key: u64) -> bool {
        fs::read_to_string(&self.counted).is_ok_and(|it| it == key.to_string())
    }

    /// Records which claim counts these processes. With 0, none does.
    pub(super) fn set_counted_by(&self, key: u64) -> io::Result<()> {
        fs::write(&self.counted, key.to_string())
    }

    /// Removes this process. If it was the last, runs `last`, and no other joins meanwhile.
    pub(super) fn leave<T>(&self, last: impl FnOnce() -> T) -> Option<T> {
        if self.shared.unlock().is_ok() && self.shared.try_lock().is_err() {
            return None;
        }
        let outcome = last();
        _ = self.shared.unlock();
        Some(outcome)
    }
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

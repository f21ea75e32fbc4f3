//! Which other hosts may use a device's namespace.

use std::path::Path;

use anyhow::{anyhow, bail, ensure};
use futures_lite::future::block_on;

use super::{Record, disk_path};
use farblock_core::frontend::{self, Claim, ClaimOptions};
use farblock_core::{Namespace, NamespaceInfo};

/// What the operator has said about other hosts.
#[derive(Clone, Copy, Debug)]
pub enum Sharing {
    /// They are kept from writing, by a claim. A read-only device takes none unless it is exclusive.
    Claimed(ClaimOptions),
    /// None of them writes. That is enforced too, where the target can.
    OnlyWriter,
    /// They may write.
    Shared,
}

impl Sharing {
    /// Takes the claim of a new device, if it is to have one.
    pub(super) fn claim(
        self,
        namespace: Namespace,
        writes: bool,
        runtime_folder: &Path,
    ) -> anyhow::Result<Option<Claim>> {
        let info = namespace.info()?;
        let terms = match self {
            Self::Claimed(terms) if terms.is_exclusive => {
                return Claim::take_on(terms, namespace, runtime_folder).map(Some);
            }
            Self::Claimed(terms) if writes => terms,
            Self::OnlyWriter if writes && info.can_persist_reservations => ClaimOptions::default(),
            _ => return check_usable(&namespace, writes).map(|()| None),
        };
        ensure!(info.can_persist_reservations, unprotected(&info));
        let claim = Claim::take_on(terms, namespace, runtime_folder)?;
        if !claim.is_persistent() {
            claim.release();
            bail!(
                "the namespace's reservations are set to end when the target restarts. Run `farblock \
                 reservation unregister`, so that this host registers afresh"
            );
        }
        Ok(Some(claim))
    }
}

fn unprotected(namespace: &NamespaceInfo) -> String {
    let cause = match namespace.can_reserve {
        true => "forgets reservations when it restarts",
        false => "has no reservations",
    };
    format!(
        "the target {cause}, so nothing would keep a second host from writing and destroying the \
         file system. Add --only-writer if no other host writes, or --shared for a cluster file system"
    )
}

/// A recovered device keeps the claim that it had, or does without one as before.
pub(super) fn resume_claim(
    record: &Record,
    number: u32,
    namespace: Namespace,
    runtime_folder: &Path,
) -> anyhow::Result<Option<Claim>> {
    let path = disk_path(number);
    let give_up = format!("Give up the I/O that waits with `farblock disconnect --force {path}`");
    if !record.claimed {
        let usable = check_usable(&namespace, !record.read_only);
        return usable
            .map(|()| None)
            .map_err(|error| anyhow!("cannot recover {path}: {error:#}. {give_up}"));
    }
    Claim::resume(record.claim_key, namespace, runtime_folder).map(Some).map_err(|error| {
        anyhow!(
            "cannot recover {path}: {error:#}. {give_up}. If no other host has written since, you \
             can run `farblock reservation acquire` and connect again instead"
        )
    })
}

/// Refuses a device without a claim whose I/O another host's reservation would fail.
fn check_usable(namespace: &Namespace, writes: bool) -> anyhow::Result<()> {
    if !namespace.info()?.can_reserve {
        return Ok(());
    }
    let (report, id) = (block_on(namespace.reservations())?, namespace.host().id());
    let Some(holder) = frontend::describe_holder(&report)
        .filter(|_| !frontend::reservation_allows(&report, id, writes))
    else {
        return Ok(());
    };
    match frontend::reservation_allows(&report, id, false) {
        true => bail!(
            "this host cannot write to the namespace: {holder}. Release it there, or add --read-only"
        ),
        false => bail!("this host cannot use the namespace: {holder}. Release it there"),
    }
}

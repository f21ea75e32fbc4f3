//! Which other hosts may use a device's namespace.

use std::path::Path;

use anyhow::{bail, ensure};
use farblock_core::frontend::{Claim, ClaimOptions, describe_holder, reservation_allows};
use farblock_core::{Namespace, NamespaceInfo};
use futures_lite::future::block_on;

/// What the operator has said about other hosts.
#[derive(Clone, Copy, Debug)]
pub enum Sharing {
    /// Other hosts may not write, which a claim enforces. A read-only device takes a claim only if
    /// that is exclusive.
    Claimed(ClaimOptions),
    /// The operator promises that no other host writes. A claim enforces it if the target can.
    OnlyWriter,
    /// Other hosts may write.
    Shared,
}

impl Sharing {
    /// Takes the claim of a new device, if it is to have one.
    pub(crate) fn claim(
        self,
        namespace: Namespace,
        writes: bool,
        runtime_folder: &Path,
    ) -> anyhow::Result<Option<Claim>> {
        let info = namespace.info()?;
        let options = match self {
            Self::Claimed(options) if options.is_exclusive => {
                return Claim::take_on(options, namespace, runtime_folder).map(Some);
            }
            Self::Claimed(options) if writes => options,
            Self::OnlyWriter if writes && info.can_persist_reservations => ClaimOptions::default(),
            _ => return check_usable(&namespace, writes).map(|()| None),
        };
        ensure!(info.can_persist_reservations, unprotected(&info));
        let claim = Claim::take_on(options, namespace, runtime_folder)?;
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

/// Refuses a device without a claim, if another host's reservation would fail its I/O.
pub fn check_usable(namespace: &Namespace, writes: bool) -> anyhow::Result<()> {
    if !namespace.info()?.can_reserve {
        return Ok(());
    }
    let (report, id) = (block_on(namespace.reservations())?, namespace.host().id());
    let Some(holder) =
        describe_holder(&report).filter(|_| !reservation_allows(&report, id, writes))
    else {
        return Ok(());
    };
    match reservation_allows(&report, id, false) {
        true => bail!(
            "this host cannot write to the namespace: {holder}. Release it there, or add --read-only"
        ),
        false => bail!("this host cannot use the namespace: {holder}. Release it there"),
    }
}

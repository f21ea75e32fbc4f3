//! Which other hosts may use a device's namespace.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use farblock_core::Namespace;
use farblock_core::frontend::{Claim, ClaimOptions, describe_holder, reservation_allows};
use futures_lite::future::block_on;

/// The flags about other hosts. By default, a writable device keeps them from writing.
#[derive(clap::Args)]
#[command(next_help_heading = "Other hosts (by default they may only read)")]
pub struct Sharing {
    /// Keep them from reading too
    #[arg(long)]
    pub claim: bool,
    /// Take the namespace from a host that has died. That host can never write again
    #[arg(long, conflicts_with = "read_only")]
    pub take_over: bool,
    /// Let them write too, as a cluster file system or a live migration needs
    #[arg(long, conflicts_with_all = ["claim", "take_over", "only_writer"])]
    pub shared: bool,
    /// Promise that none of them writes, where the target cannot keep them from it
    #[arg(long, conflicts_with_all = ["claim", "take_over"])]
    only_writer: bool,
}

impl Sharing {
    /// Takes the claim of a new device, if it is to have one.
    pub fn take_claim(
        &self,
        namespace: Namespace,
        writes: bool,
        runtime_folder: &Path,
    ) -> Result<Option<Claim>> {
        let info = namespace.info()?;
        let options = ClaimOptions { is_exclusive: self.claim, takes_over: self.take_over };
        if self.claim {
            return Claim::take_on(options, namespace, runtime_folder).map(Some);
        }
        // A claim enforces the promise of --only-writer too, if the target can keep one.
        if !writes || self.shared || self.only_writer && !info.can_persist_reservations {
            return check_usable(&namespace, writes).map(|()| None);
        }
        let cause = match info.can_reserve {
            true => "forgets reservations when it restarts",
            false => "has no reservations",
        };
        ensure!(
            info.can_persist_reservations,
            "the target {cause}, so nothing would keep a second host from writing and destroying \
             the file system. Add --only-writer if no other host writes, or --shared for a cluster \
             file system"
        );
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

/// Refuses a device without a claim, if another host's reservation would fail its I/O.
pub fn check_usable(namespace: &Namespace, writes: bool) -> Result<()> {
    if !namespace.info()?.can_reserve {
        return Ok(());
    }
    let (report, id) = (block_on(namespace.reservations())?, namespace.host().id());
    let is_kept_out = !reservation_allows(&report, id, writes);
    let Some(holder) = describe_holder(&report).filter(|_| is_kept_out) else { return Ok(()) };
    match reservation_allows(&report, id, false) {
        true => bail!(
            "this host cannot write to the namespace: {holder}. Release it there, or add --read-only"
        ),
        false => bail!("this host cannot use the namespace: {holder}. Release it there"),
    }
}

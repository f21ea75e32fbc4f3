//! Farblock's real target and initiator on one thread, in a simulated world.
//!
//! [`simulate`] plays one seed: `scenario` has the plot, `cluster` runs the threads, `workload` and
//! `faults` say what happens, and `checks` judges it from outside. [`takeover`] is a
//! world of its own, for gateways of Ceph.

mod checks;
mod cluster;
#[expect(unsafe_code)]
mod counting;
mod faults;
pub mod initiator;
mod reuse;
mod scenario;
mod succession;
pub mod takeover;
pub mod target;
mod workload;
pub mod world;

use farblock::Uuid;
use farblock_fabric::{CHUNK_BYTES, PoolSize};
use farblock_target_core::export::{Access, Geometry, NamespaceExport, Storage, SubsystemExport};

pub use crate::counting::Counting;
pub use crate::scenario::{Summary, simulate};
use crate::world::BLOCK;

/// The subsystem that is served.
pub const NQN: &str = "nqn.2026-12.org.example:simulated";

/// A pool with so many MiB for transfers.
pub fn pool(mebibytes: usize) -> PoolSize {
    PoolSize { transfer_bytes: mebibytes * CHUNK_BYTES, capsule_bytes: CHUNK_BYTES }
}

/// Namespace `id`, on the world's drive with this index.
pub fn namespace(id: u32, drive: usize, blocks: usize) -> NamespaceExport {
    let geometry = Geometry::plain(BLOCK as u32, (blocks * BLOCK) as u64);
    NamespaceExport::new(
        id,
        Uuid::from_u128(id.into()),
        Some(Storage::new(world::backend(drive))),
        geometry,
    )
}

/// The subsystem, open to any host.
pub fn subsystem(namespaces: Vec<NamespaceExport>) -> SubsystemExport {
    let nqn = NQN.parse().expect("a valid name");
    SubsystemExport::new(nqn, "1".into(), Access::AnyHost, namespaces)
}

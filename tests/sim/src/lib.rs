//! Farblock's real target and initiator on one thread, in a simulated world.

pub mod world;

use farblock::Uuid;
use farblock_fabric::{CHUNK_BYTES, PoolSize};
use farblock_target::export::{
    Access, Geometry, Medium, MemoryDisk, NamespaceExport, SubsystemExport, WriteCache,
};

use crate::world::BLOCK;

/// The subsystem that is served.
pub const NQN: &str = "nqn.2026-12.org.example:simulated";

/// A pool with so many MiB for transfers.
pub fn pool(mebibytes: usize) -> PoolSize {
    PoolSize { transfer_bytes: mebibytes * CHUNK_BYTES, capsule_bytes: CHUNK_BYTES }
}

/// Namespace `id`, which is on drive `id - 1` of the world, whatever its medium says.
pub fn namespace(id: u32, blocks: usize, write_cache: WriteCache) -> NamespaceExport {
    let block_bytes = BLOCK as u32;
    NamespaceExport {
        id,
        label: format!("drive {id}"),
        uuid: Uuid::from_u128(id.into()),
        nguid: [id as u8; 16],
        medium: Medium::Memory(MemoryDisk::new(BLOCK).expect("a page")),
        geometry: Geometry {
            block_bytes,
            blocks: blocks as u64,
            physical_block_bytes: block_bytes,
            optimal_write_bytes: 0,
            discard_bytes: block_bytes,
        },
        read_only: false,
        write_cache,
    }
}

/// The subsystem, open to any host.
pub fn subsystem(namespaces: Vec<NamespaceExport>) -> SubsystemExport {
    let nqn = NQN.parse().expect("a valid name");
    SubsystemExport { nqn, serial: "1".into(), access: Access::AnyHost, namespaces }
}

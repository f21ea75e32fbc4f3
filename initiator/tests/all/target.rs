// A target on loopback that serves memory. The documentation's examples include this file too.

use farblock_backend::MemoryDisk;
use farblock_fabric::{Endpoint, Transport};
use farblock_target_core::Settings;
use farblock_target_core::export::{
    Access, Geometry, NamespaceExport, Storage, SubsystemExport, WriteCache,
};
use uuid::Uuid;

pub const NQN: &str = "nqn.2026-12.org.example:test";

#[derive(Clone)]
pub struct Drive {
    pub id: u32,
    pub uuid: Uuid,
    pub memory: MemoryDisk,
    pub block_bytes: u32,
    pub read_only: bool,
    pub write_back: bool,
}

impl Drive {
    pub fn new(id: u32, bytes: usize, block_bytes: u32) -> Self {
        let memory = MemoryDisk::new(bytes).unwrap();
        Self { id, uuid: Uuid::new_v4(), memory, block_bytes, read_only: false, write_back: false }
    }

    /// The bytes themselves, not through any connection.
    pub fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.memory.size()];
        self.memory.read(0, &mut bytes);
        bytes
    }

    fn export(&self) -> NamespaceExport {
        let geometry = Geometry::plain(self.block_bytes, self.memory.size() as u64);
        let storage = Some(Storage::new(std::sync::Arc::new(self.memory.clone())));
        let mut export = NamespaceExport::new(self.id, self.uuid, storage, geometry);
        export.read_only = self.read_only;
        export.write_cache = if self.write_back { WriteCache::Back } else { WriteCache::Through };
        export
    }
}

pub struct Target {
    pub port: u16,
    drives: Vec<Drive>,
    _running: farblock_target_core::Target,
}

impl Target {
    /// One namespace of 8 MiB, in blocks of 4 KiB.
    pub fn new() -> Self {
        Self::serving(&[(NQN, &[&Drive::new(1, 8 << 20, 4096)])])
    }

    pub fn serving(subsystems: &[(&str, &[&Drive])]) -> Self {
        let exports = subsystems.iter().enumerate().map(|(index, (nqn, drives))| {
            let namespaces = drives.iter().map(|drive| drive.export()).collect();
            SubsystemExport::new(
                nqn.parse().unwrap(),
                format!("test-{index}"),
                Access::AnyHost,
                namespaces,
            )
        });
        let running =
            farblock_target_core::Target::start(exports.collect(), Settings::default()).unwrap();
        let any_port = Endpoint { transport: Transport::Tcp, socket: ([127, 0, 0, 1], 0).into() };
        let port = running.listen(&[any_port.into()]).unwrap()[0].socket.port();
        let drives = subsystems.iter().flat_map(|(_, drives)| drives.iter().copied().cloned());
        Self { port, drives: drives.collect(), _running: running }
    }

    /// The first that it serves.
    pub fn drive(&self) -> &Drive {
        &self.drives[0]
    }

    pub fn address(&self) -> String {
        format!("tcp://127.0.0.1:{}", self.port)
    }

    pub fn url(&self, nsid: u32) -> String {
        format!("{}/{NQN}/{nsid}", self.address())
    }
}
